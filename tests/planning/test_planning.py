"""`attnres plan` against real steps, and its simulation against cases that can be worked out by hand."""

import ctypes
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.profiler._utils import traverse_dfs

from attnres_parallel.pipeline.orders import Pass, training_order
from attnres_parallel.pipeline.plan import Carried, make_plan
from attnres_parallel.pipeline.program import make_programs
from attnres_parallel.pipeline.simulate import simulate
from attnres_parallel.runtime.layout import placement
from attnres_train.commands.main import main
from attnres_train.loading import load_config
from attnres_train.planning import search
from attnres_train.planning.activations import stage_footprint
from attnres_train.planning.memory import could_fit, fits, peak_memory
from attnres_train.planning.setup import Cluster, Setup
from attnres_train.planning.simulator import RankSimulator
from attnres_train.planning.timing import simulate_step, step_seconds
from ranks import run_ranks
from small import K3, K3_METHODS, SMALL, engine_for, metrics_of, noise, own_rows, random_batch, routers_of, small_config
from tracing import traced
from turns import slow

MEDIUM = (
    "model.layers=12 model.hidden=2048 model.vocab_size=32000 model.heads=16 model.kv_heads=4 model.head_dim=128 "
    "model.mlp_hidden=8192 model.moe.experts=16 model.moe.expert_hidden=1024 train.seq_len=4096 "
    "train.micro_batch=1 train.global_batch=32"
)


def cluster(world, gpu_gib=80, link=40e9):
    return Cluster(world, node_gpus=4, gpu_bytes=gpu_gib * 2**30, flops=4e14, node_link=8 * link, network_link=link)


@pytest.fixture
def plan(capsys):
    def run(words):
        assert main(["plan", "--json", *words.split()]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def timeline(schedule, ranks, chunks, microbatches, transfer=0.0):
    """Forward, input-gradient and weight-gradient passes each take 1."""
    stages = ranks * chunks
    plan = make_plan(placement(schedule, ranks, chunks), range(1, stages), stages, lambda _: Carried(live=1))
    orders = [training_order(schedule, rank, ranks, chunks, microbatches) for rank in range(ranks)]

    def duration(compute):
        return 2 if compute.kind is Pass.BACKWARD and schedule != "zbv" else 1

    return simulate(
        make_programs(plan, orders, duration), lambda each, start: start + duration(each), lambda _: transfer
    )


def test_simulated_bubbles_equal_their_formulas():
    assert timeline("1f1b", 8, 1, 32).idle_fraction == pytest.approx(7 / (32 + 7))
    assert timeline("interleaved", 8, 2, 32).idle_fraction == pytest.approx(7 / (64 + 7))
    assert timeline("zbv", 8, 2, 32).idle_fraction == pytest.approx(7 / (192 + 7))  # 3.52%
    assert timeline("1f1b", 2, 1, 1, transfer=0.25).end == 1 + 0.25 + 1 + 2 + 0.25 + 2


@pytest.mark.parametrize(("schedule", "chunks"), [("1f1b", 1), ("interleaved", 2), ("zbv", 2)])
def test_messages_overlap_compute(schedule, chunks):
    """A rank that waited for each of its sends and receives would lose 4 x 0.2 a stage and microbatch."""
    lost = timeline(schedule, 4, chunks, 32, transfer=0.2).end - timeline(schedule, 4, chunks, 32).end
    assert lost < 0.5 * (4 * 0.2 * chunks * 32)


def test_a_longer_warm_up_leaves_only_the_messages_that_fill_and_drain_the_pipeline_exposed():
    free = timeline("1f1b", 8, 1, 64).end
    assert timeline("interleaved", 8, 1, 64).end == free
    assert timeline("interleaved", 8, 1, 64, transfer=0.2).end == pytest.approx(free + 2 * 7 * 0.2)
    assert timeline("1f1b", 8, 1, 64, transfer=0.2).end > free + 64 * 0.2


@pytest.mark.parametrize(
    ("world", "overrides"),
    [
        (4, "parallel.pp=2 parallel.vpp=3 train.dtype=bfloat16"),
        *slow(
            (4, "parallel.pp=2 parallel.tp=2 parallel.schedule=zbv residual=full"),
            (4, "parallel.pp=2 parallel.vpp=2 parallel.cp=2 parallel.block_cache=false"),
        ),
    ],
)
def test_planned_bytes_equal_the_measured_ones(plan, train, tmp_path, world, overrides):
    train(world, f"train.micro_batch=1 {overrides} train.steps=1")
    (row,) = metrics_of(tmp_path / "run")
    planned = plan(f"--world {world} {SMALL} {overrides}")
    assert sum(planned["pipeline_bytes"]) == row["pipeline_bytes"] > 0
    assert sum(planned["pipeline_bytes_uncached"]) == row["pipeline_bytes_uncached"]


def allocated_at_the_peak(config):
    """A real step in which the fused kernels allocate what they would on a GPU, but are never launched."""
    from triton.runtime.interpreter import InterpretedFunction

    from attnres_train.kernels.fused import inputs
    from attnres_train.residual.schemes import block
    from attnres_train.training import job

    job.inductor = traced
    InterpretedFunction.run = lambda *_, **__: None
    inputs.INTERPRETER_DTYPES = inputs.GPU_DTYPES
    choose = block.choose_kernels
    block.choose_kernels = lambda _, device, *__: choose("triton", device, torch.float32)
    # The profiler sees only this thread, and one of gloo's may be the last to hold a buffer. With this flag the
    # allocator's own total counts what every thread frees.
    c10 = ctypes.CDLL(Path(torch.__file__).with_name("lib") / "libc10.so")
    ctypes.c_bool.in_dll(c10, "FLAGS_caffe2_report_cpu_memory_usage").value = True
    with torch.profiler.profile(profile_memory=True) as profile, engine_for(config) as engine:
        for router in routers_of(engine):  # the outputs of the kernels are garbage, so route evenly without them
            router.logits = partial(
                lambda logits, rows: logits(rows).nan_to_num() * 0 + noise("routing", (len(rows), 8)), router.logits
            )
        engine.compute_gradients(own_rows(engine, random_batch(config)))
        engine.update(0.01, 1.0, 0)
    events = traverse_dfs(profile.profiler.kineto_results.experimental_event_tree())
    return max(event.extra_fields.total_allocated for event in events if event.name == "[memory]")


@pytest.mark.skipif(torch.cuda.is_available(), reason="`make gpu-check` measures the GPU itself")
@pytest.mark.parametrize(
    ("world", "overrides"),
    [
        (1, ""),
        (1, "train.recompute=full"),
        (1, "train.seq_len=8 model.moe.expert_hidden=256"),  # the update sets the peak
        (2, "parallel.pp=2 parallel.vpp=2"),
        (2, "parallel.ep=2"),
        *slow(
            (1, "train.dtype=bfloat16 train.global_batch=2"),
            (1, "train.recompute=selective model.vocab_size=4096"),
            (1, "train.fast_paths=[fused_experts] model.moe.top_k=4"),
            (1, "model.vocab_size=32768 train.seq_len=512 train.global_batch=2"),  # the loss has eight chunks
            (1, "train.compile=true model.moe.expert_hidden=128"),
            (1, "model.attention=[mla] model.mla.kv_rank=32 model.mla.shared_key_dim=8"),
            (
                1,
                f"{K3} model.attention=[mla] model.moe.latent_dim=32 {K3_METHODS} optim.qk_clip=null "
                "train.global_batch=2",
            ),
            (2, "parallel.pp=2 model.mtp_layers=1"),
            (2, "parallel.pp=2 parallel.schedule=zbv"),
            (2, "parallel.pp=2 parallel.schedule=zbv train.recompute=full"),
            (2, "parallel.pp=2 residual=full train.recompute=full"),
            (2, "parallel.tp=2"),
            (2, "parallel.cp=2 parallel.ep=2 train.recompute=full"),
        ),
    ],
)
def test_estimated_memory_is_near_a_real_steps(world, overrides):
    shape = "model.layers=6 model.hidden=64 model.head_dim=16 model.qk_norm=false model.moe.expert_hidden=32"
    config = small_config(f"{shape} train.seq_len=256 train.micro_batch=2 train.global_batch=8 {overrides}")
    measured = run_ranks(world, allocated_at_the_peak, config)
    estimated = [memory.total for memory in peak_memory(Setup(config, cluster(world)))]
    assert estimated * (world // config.parallel.pp) == pytest.approx(measured, rel=0.15)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="`make gpu-check` measures the GPU itself")
@pytest.mark.parametrize("dimension", ["parallel.ep=2", "parallel.tp=2"])
def test_overlap_adds_little_to_a_real_steps_peak(dimension):
    keys = f"model.layers=6 model.hidden=64 train.seq_len=256 train.micro_batch=2 train.global_batch=8 {dimension}"
    overlapped, blocking = (
        max(run_ranks(2, allocated_at_the_peak, small_config(f"{keys} parallel.overlap={key}")))
        for key in ("true", "false")
    )
    assert overlapped <= 1.1 * blocking


@pytest.mark.parametrize("millions", [194, 241, 296, 436, 528])
def test_the_ladder_has_the_papers_sizes_and_fits_eight_gpus(plan, millions):
    planned = plan(f"--world 8 experiment=paper_{millions}m")
    assert planned["active_parameters"] == pytest.approx(millions * 1e6, rel=0.04)
    assert planned["fits"]


def test_the_large_model_has_48b_parameters_and_fits_1024_gpus(plan):
    planned = plan("--world 1024 experiment=paper_48b")
    assert planned["parameters"] == pytest.approx(48e9, rel=0.04)
    assert planned["fits"]
    model = load_config(["model=paper_48b"]).model
    assert [layer + 1 for layer in range(27) if model.kind(2 * layer) == "mla"] == [4, 8, 12, 16, 20, 24, 27]


def test_zbv_needs_the_activations_of_1f1bs_first_rank_and_still_gains_from_recomputation():
    def setup(overrides):
        shape = "model.layers=32 model.vocab_size=264 model.moe.dense_layers=0 residual.block_size=4 parallel.pp=8"
        return Setup(load_config(f"{MEDIUM} {shape} {overrides}".split()), cluster(8))

    def activations(overrides):
        return [rank.activations for rank in peak_memory(setup(overrides))]

    limit = activations("parallel.schedule=1f1b train.compile=false")[0]
    with_head, *others = activations("parallel.schedule=zbv train.compile=false")
    # Compiled chains keep less for a backward pass, but as much for a weight pass. 1F1B holds 16 of these stages.
    compiled = setup("parallel.schedule=zbv")
    stage = stage_footprint(compiled, compiled.pipeline.plan.stages[1])
    assert max(activations("parallel.schedule=zbv")[1:]) <= min(limit, 16 * 4096 * max(stage.saved, stage.deferred))
    assert max(others) <= limit
    assert with_head <= limit + 4096 * (2 * 2048 + 2 * 264)  # the head's input and logits
    assert max(activations("parallel.schedule=zbv train.recompute=full")) < limit / 10


def test_faster_links_and_the_cache_shorten_the_simulated_step():
    def step(link, cache=True):
        config = load_config(f"{MEDIUM} parallel.pp=4 parallel.vpp=3 parallel.block_cache={cache}".split())
        return simulate_step(Setup(config, cluster(16, link=link)))

    free, cached, uncached = step(1e20), step(1e10), step(1e10, cache=False)
    assert free.seconds < cached.seconds < uncached.seconds
    assert free.exposed_communication == pytest.approx(0, abs=1e-6)
    assert cached.exposed_communication == pytest.approx(1 - free.seconds / cached.seconds)
    assert cached.bubble * cached.seconds == pytest.approx(free.bubble * free.seconds)


def test_one_rank_takes_its_flops_over_its_speed(plan):
    planned = plan(f"--world 1 --tflops 100 --memory-speed 1e9 {MEDIUM} optim=adamw")
    assert planned["simulated_step"]["tokens_per_second"] == pytest.approx(1e14 / planned["flops_per_token"], rel=1e-4)


def test_attnres_costs_its_traffic_on_one_rank_and_more_in_a_pipeline_without_the_cache(plan):
    alone = plan(f"--world 1 {MEDIUM}")
    twin = plan(f"--world 1 {MEDIUM} residual=prenorm")
    assert twin["simulated_overhead"] is None
    extra = alone["simulated_step"]["seconds"] / twin["simulated_step"]["seconds"] - 1
    assert alone["simulated_overhead"] == pytest.approx({"cached": extra, "uncached": extra})
    slow = [
        plan(f"--world 1 --memory-speed 1500 {MEDIUM} {keys}")["simulated_step"]["seconds"]
        for keys in ("", "residual=prenorm")
    ]
    assert slow[0] - slow[1] == pytest.approx(2 * extra * twin["simulated_step"]["seconds"])

    words = f"--world 4 --node-gpus 1 {MEDIUM} parallel.pp=4 parallel.vpp=2"
    overhead = plan(words)["simulated_overhead"]
    assert overhead == plan(f"{words} parallel.block_cache=false")["simulated_overhead"]
    assert overhead["uncached"] > overhead["cached"] > extra


def test_the_search_finds_what_trying_every_layout_finds():
    config, small_gpus = load_config(f"{MEDIUM} model.layers=4 train.global_batch=8".split()), cluster(4, gpu_gib=4)
    seconds, tried = [], 0
    for family in search._families(config, small_gpus):
        for keys in family.pipelines:
            if keys["pp"] * keys["vpp"] > config.model.sublayers:
                continue
            tried += 1
            for recompute in ("none", "selective", "full"):
                setup = family.setup(keys, recompute)
                if all(fits(memory, setup) for memory in peak_memory(setup)):
                    seconds.append(step_seconds(setup))
                    assert could_fit(setup)
                    peak = max(memory.total for memory in peak_memory(setup))
                    assert family.least_memory(keys["pp"], recompute) <= peak
                    assert max(bound.seconds for bound in search._checks(family, keys, search._Effort())) <= seconds[
                        -1
                    ] * (1 + 1e-9)
                    break
    assert 3 < len(seconds) < tried
    found = list(map(step_seconds, search.best_layouts(config, small_gpus, 3)))
    assert found == pytest.approx(sorted(seconds)[:3], rel=search.TIE)


def test_a_search_that_reaches_its_limit_still_gives_layouts_that_fit_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(search, "_MOST_PASSES", 0)
    config = load_config(f"{MEDIUM} model.layers=4 train.global_batch=8".split())
    found = search.best_layouts(config, cluster(4, gpu_gib=4, link=4e9), 3)
    assert [all(fits(memory, setup) for memory in peak_memory(setup)) for setup in found] == [True] * 3
    assert "stopped at its limit" in caplog.text


@pytest.mark.parametrize(
    "keys", ["parallel.schedule=zbv parallel.ep=2", "parallel.vpp=2 parallel.tp=2 model.mtp_layers=1", ""]
)
def test_remembered_passes_take_as_long_as_played_ones(monkeypatch, keys):
    setup = Setup(load_config(f"{MEDIUM} model.layers=6 parallel.pp=2 {keys}".split()), cluster(4, link=4e9))
    remembered, build = step_seconds(setup), RankSimulator.__init__

    class Forgetful(dict):
        def __setitem__(self, key, value):
            pass

    def build_without_memory(self, *arguments):
        build(self, *arguments)
        self._outcomes = Forgetful()

    monkeypatch.setattr(RankSimulator, "__init__", build_without_memory)
    assert step_seconds(setup) == pytest.approx(remembered, rel=1e-12)


def test_small_products_latency_and_uneven_routing_cost_time(plan):
    def seconds(words):
        return plan(f"--world 8 --node-link 1e9 {MEDIUM} model.layers=2 {words}")["simulated_step"]["seconds"]

    assert seconds("model.moe.experts=512") > 1.2 * seconds(
        "model.moe.experts=512 train.micro_batch=4"
    )  # 16 rows for each expert, or 64
    even = seconds("parallel.ep=8 --routing-spread 0 --latency 0")
    assert seconds("parallel.ep=8 --routing-spread 0 --latency 100") > 1.01 * even
    assert seconds("parallel.ep=8 --routing-spread 1 --latency 0") > 1.01 * even


@pytest.mark.parametrize("dimension", ["", "parallel.ep=8", "parallel.tp=4", "parallel.cp=4 train.seq_len=16384"])
def test_overlap_hides_most_of_the_simulated_exchanges_in_little_memory(plan, dimension):
    overlapped, blocking = (plan(f"--world 8 {MEDIUM} {dimension} parallel.overlap={key}") for key in ("true", "false"))
    exposed = [each["simulated_step"]["exposed_communication"] for each in (overlapped, blocking)]
    assert exposed[0] < 0.4 * exposed[1]
    assert overlapped["estimated_memory"][0]["total"] <= 1.1 * blocking["estimated_memory"][0]["total"]


def test_the_budget_has_the_runs_length_and_a_real_checkpoints_size(plan, train, tmp_path):
    train(2, "train.steps=2")
    planned = plan(f"--world 2 {SMALL} train.steps=2")
    budget, seconds = planned["budget"], planned["simulated_step"]["seconds"]
    files = list((tmp_path / "run" / "checkpoints").rglob("*.safetensors"))
    tensors = [tensor for file in files for name, tensor in load_file(file).items() if "buffer/" not in name]
    assert budget["checkpoint_bytes"] == budget["host_bytes"] == sum(tensor.nbytes for tensor in tensors)
    assert (budget["days"] * 86400, budget["gpu_hours"] * 3600) == pytest.approx((2 * seconds, 4 * seconds))
    assert budget["mfu"] == pytest.approx(planned["flops_per_token"] * 4 * 16 / seconds / 2 / 989e12)


def test_the_best_layouts_overrides_reproduce_its_plan(plan):
    found = plan(f"--world 8 --best 2 {MEDIUM}")
    first, second = found.pop("best")
    assert first["simulated_step"]["seconds"] <= second["simulated_step"]["seconds"]
    assert plan(f"--world 8 {MEDIUM} {first['overrides']}") == found


def test_the_command_draws_warns_and_never_imports_megatron(tmp_path):
    words = f"plan --world 1024 {MEDIUM} train.global_batch=2048 parallel.pp=4 parallel.schedule=zbv --gpu-gib 4"
    command = [sys.executable, "-X", "importtime", "-m", "attnres_train", *words.split(), "--timeline", "step.png"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120, check=True)
    assert all(text in process.stdout for text in ("dp=256", "3 to 3", "Estimated peak memory", "Simulated step"))
    assert "will not fit" in process.stderr
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in process.stderr.splitlines()}
    assert "attnres_train" in imported and "megatron" not in imported
    assert (tmp_path / "step.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--world 0", "--world 0"),
        ("--world 2 --network-link nan", "--network-link nan"),
        ("--world 3 parallel.pp=2", "parallel.pp=2"),
        ("--world 2 --timeline step.txt", "step.txt"),
        ("--world 2 --best 1 --gpu-gib 0.001", "No layout"),
    ],
)
def test_bad_input(capsys, words, complaint):
    assert main(["plan", *words.split()]) == 2
    assert complaint in capsys.readouterr().err
