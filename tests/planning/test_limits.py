"""What `plan` and `train --check` say of a recipe's stages, and of what they do not know."""

import json
import shlex

import pytest

from attnres_train.commands.main import main
from attnres_train.loading import load_config
from attnres_train.planning.limits import unseen_keys
from attnres_train.planning.measured import GemmSpeeds, Measured, StepFit
from attnres_train.planning.stage_keys import STAGE_KEYS, periods_of, values_of, with_stage_keys
from attnres_train.schema.recipe import Recipe

DENSE = (
    "model.layers=4 model.hidden=1024 model.heads=8 model.kv_heads=8 model.head_dim=128 model.mlp_hidden=4096 "
    "model.moe.experts=0 train.seq_len=2048 train.global_batch=16 train.micro_batch=1 train.steps=100"
)
LONG = "stages.long.first_step=90 stages.long.train.seq_len=65536 stages.long.train.global_batch=4"


@pytest.fixture
def plan(capsys):
    def run(words):
        assert main(["plan", "--json", *shlex.split(words)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def cluster(tmp_path):
    """A machine whose GEMMs all run at 1 TFLOP/s, and on which nothing else takes time."""
    flat = GemmSpeeds((1,), (1,), ((1e12,),))
    seen = unseen_keys(load_config([]), "cpu")
    fit = StepFit(seen, launch_seconds=0, activation_trips=0, update_seconds=0.5, update_trips=1)
    measured = Measured("cpu", "abacus", "float32", 1, 1, 2**40, 1e12, flat, flat, 1e12, 1e30, fits=(fit,))
    (tmp_path / "cluster.json").write_text(measured.as_json())
    return tmp_path / "cluster.json"


def test_the_best_layouts_fit_every_stage_and_their_overrides_say_how(plan):
    words = f"--world 4 --gpu-gib 3 {DENSE} {LONG}"
    alone = plan(f"--world 4 --gpu-gib 3 {DENSE} --best 1")["best"][0]["overrides"]
    assert [stage["fits"] for stage in plan(f"{words} {alone} stages.long.train.micro_batch=1")["stages"]] == [
        True,
        False,
    ]
    found = plan(f"{words} --best 2")
    for layout in found["best"]:
        assert "stages.long." in layout["overrides"]
        assert [stage["fits"] for stage in plan(f"{words} {layout['overrides']}")["stages"]] == [True, True]
    assert plan(f"{words} {found.pop('best')[0]['overrides']}") == found


def test_the_best_layouts_divide_a_ramps_batches(plan):
    ramp = f"--world 4 {DENSE} train.start_batch=2 train.ramp_tokens=100000"
    assert plan(f"{ramp} {plan(f'{ramp} --best 1')['best'][0]['overrides']}")["fits"]


def test_a_stage_that_no_layout_fits_is_named(capsys):
    assert main(["plan", *f"--world 2 --gpu-gib 1.5 --best 1 {DENSE} {LONG}".split()]) == 2
    assert "in stages.long" in capsys.readouterr().err


def test_keys_for_one_stage_leave_the_others_as_they_were():
    config = load_config(f"{DENSE} {LONG} stages.last.first_step=95 stages.last.train.recompute=full".split())
    before = [values_of(part.config, STAGE_KEYS) for part in periods_of(Recipe(config))]
    changed = with_stage_keys(config, {1: {"parallel.cp": 2, "train.recompute": "selective"}})
    before[1] |= {"parallel.cp": 2, "train.recompute": "selective"}
    assert [values_of(part.config, STAGE_KEYS) for part in periods_of(Recipe(changed))] == before


@pytest.mark.parametrize(("share", "code"), [(2, 0), (0.95, 0), (0.8, 2)])
def test_check_names_the_stage_and_fails_beyond_the_estimates_error(plan, corpus, tmp_path, capsys, share, code):
    keys = "model.hidden=512 stages.long.first_step=100 stages.long.train.seq_len=1024 data.val_fraction=0.1"
    needed = plan(f"--world 1 {keys}")["stages"][1]["estimated_memory"] / 2**30
    words = f"train --check --gpu-gib {share * needed} {keys} data.paths=[{corpus}] run.dir={tmp_path}"
    assert main(words.split()) == code
    assert ("will not fit in stages.long" in capsys.readouterr().err) == (share < 1)


def test_days_give_the_tokens_that_fit(plan):
    planned = plan(f"--world 4 {DENSE} --days 2")
    assert planned["within_days"]["tokens"] == pytest.approx(2 * 86400 * planned["simulated_step"]["tokens_per_second"])
    recipe = plan(f"--world 4 {DENSE} {LONG}")
    within = plan(f"--world 4 {DENSE} {LONG} --days {recipe['budget']['days'] * 3}")["within_days"]
    assert within["tokens"] == pytest.approx(3 * sum(stage["tokens"] for stage in recipe["stages"]))


def test_assumed_speeds_and_keys_without_a_model_are_named(plan, capsys):
    assert plan(f"--world 1 {DENSE}")["not_modelled"] == []
    keys = ["model.fp8=current", "optim.qk_clip=100.0", "train.compile=false"]
    assert main(["plan", "--world", "1", *DENSE.split(), *keys]) == 0
    *_, speeds, unseen = capsys.readouterr().out.splitlines()
    assert "all are assumed (--tflops 400" in speeds
    assert unseen.endswith(" ".join(keys))


def test_narrow_experts_get_a_lower_mfu_than_moonlights(plan):
    wide = "--world 16 model=moonlight_16b parallel.ep=8 train.seq_len=4096 train.micro_batch=1 train.global_batch=256"
    assert plan("--world 8 experiment=paper_194m")["budget"]["mfu"] < plan(wide)["budget"]["mfu"]


def test_measured_speeds_take_the_place_of_the_assumed_ones(plan, cluster):
    planned = plan(f"--cluster {cluster} {DENSE} optim=adamw")
    assert planned["simulated_step"]["seconds"] == pytest.approx(planned["flops_per_token"] * 16 * 2048 / 1e12 + 0.5)
    assert planned["speeds"] == {"measured_on": "1 x abacus", "assumed": {"routing-spread": 0.2}}
    assert planned["not_modelled"] == []
    larger = plan(f"--cluster {cluster.parent} --world 2 {DENSE} train.compile=true")
    assert larger["speeds"]["assumed"].keys() == {"network-link", "latency", "routing-spread"}
    assert larger["not_modelled"] == ["train.compile=true"]


@pytest.mark.parametrize(
    ("change", "words", "complaint"),
    [
        ({"format_version": 2}, "", "Upgrade"),
        ({"memory_speed": -1}, "", "memory_speed=-1"),
        ({"dense_gemms": {"rows": [1, 2], "widths": [1], "flops": [[1]]}}, "", "a figure for each"),
        ({"format_version": None}, "", "holds no measured speeds"),
        ({}, "train.dtype=bfloat16", "was measured in float32"),
        ({}, "--tflops 3", "--tflops"),
        ({}, "--days 0", "--days 0"),
    ],
)
def test_bad_input(cluster, capsys, change, words, complaint):
    cluster.write_text(json.dumps(json.loads(cluster.read_text()) | change))
    assert main(["plan", "--cluster", str(cluster), *words.split()]) == 2
    assert complaint in capsys.readouterr().err
