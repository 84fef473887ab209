"""The queue, in its order. A new job is one line here, and then `make docs`."""

from dataclasses import replace
from typing import get_args

from attnres_train.kernels.fast_paths import DEFAULT_FAST_PATHS, FastPath
from benchmarks.gpu_queue.job import Job

OPTIONAL_PATHS = tuple(name for name in get_args(FastPath) if name not in DEFAULT_FAST_PATHS["cuda"])
PEERS = {"megatron-core": "megatron", "torchtitan": "torchtitan", "transformers": "transformers"}  # and their modules
PAIRED_WIDTHS = (256, 512, 768)
PAIRED_SEEDS = (0, 1)
PAIRED_ARMS = {
    "prenorm": "residual=prenorm",
    "block": "residual=block",
    "block-slow-queries": "residual=block residual.query_lr_multiplier=0.2",
}

_MEASURES = "benchmarks.gpu_queue.measures"
_REAL_TEXT = "benchmarks.gpu_queue.real_text"
_LONG = 480  # seconds: nearly a whole piece
_FP8 = "model.fp8=current"
_FP8_PATHS = tuple(path for path in OPTIONAL_PATHS if path != "fused_experts")
_QK_CLIP = "optim.qk_clip=100"


def check(part: str, about: str, seconds: int = 240, share: float = 0.1, needs: tuple[str, ...] = ()) -> Job:
    """A part of `make gpu-check`."""
    return Job(f"check/{part}", about, f"{_MEASURES}:check", (part,), seconds, share, needs)


def step(name: str, about: str, overrides: str = "", paths: tuple[str, ...] = (), model: str = "436m-gqa") -> Job:
    """Times a whole step. `paths` are added to the default fast paths."""
    seconds = 200 if model == "436m-gqa" else 300  # KDA's kernels are tuned in every process
    arguments = (model, overrides, *paths)
    return Job(name, about, f"{_MEASURES}:step", arguments, seconds, needs_gpu=paths == ("cuda_graphs",))


def row(name: str, about: str, function: str) -> Job:
    """A whole row of `benchmarks.speed`."""
    return Job(name, about, f"{_MEASURES}:row", (f"benchmarks.speed.{function}",), _LONG)


def _training(name: str, about: str, paths: tuple[str, ...] = ()) -> Job:
    return Job(name, about, f"{_REAL_TEXT}:train_and_resume", paths, _LONG, share=0.75)


def _residual(arm: str, about: str, module: str | None = None) -> Job:
    needs = (module,) if module else ()
    return Job(f"residual/{arm}", about, f"{_MEASURES}:residual_path", (arm,), needs=needs, needs_gpu=bool(module))


def _peer(name: str) -> Job:
    about = f"{name} without AttnRes"
    return Job(f"throughput/{name}", about, f"{_MEASURES}:peer_step", (name,), 240, needs=(PEERS[name],))


def _twins(model: str) -> list[Job]:
    """Next to each other, so that the card's clock has little time to drift."""
    return [
        step(f"overhead-{model}/{scheme}{suffix}", f"{name}{about}", f"residual={scheme}", paths, model)
        for suffix, about, paths in [("", "", ()), ("-tuned", ", with every fast path", OPTIONAL_PATHS)]
        for scheme, name in {"block": "Block AttnRes", "prenorm": "PreNorm"}.items()
    ]


def _alone(path: str) -> Job:
    return step(f"fast-path/{path}", "This path alone", _QK_CLIP if path == "fused_max_logit" else "", (path,))


def _paired(width: int, seed: int, arm: str) -> Job:
    arguments = (width, f"{PAIRED_ARMS[arm]} run.seed={seed}")
    name = f"paired/{width}/seed{seed}/{arm}"
    return Job(name, "16 layers on 33M tokens of real text", f"{_REAL_TEXT}:paired_run", arguments, _LONG, 1 / 3)


def _warm_up(job: Job, function: str, arguments: tuple[str | int, ...], share: float, *warms: str) -> Job:
    """It needs what `job` needs."""
    target = f"{_MEASURES}:{function}"
    name = f"warm-up/{job.name}"
    return replace(job, name=name, target=target, arguments=arguments, seconds=330, share=share, warms=warms)


_FLA = _residual("fla", "The same with FLA's `fused_attnres`", "fla")
_OURS = _residual("ours", "The residual path alone")
_UNPADDED = _residual("unpadded", "The same with `unpadded_read`")

JOBS = [
    # 1. The main job works. Beside it, spare cores compile what the timed jobs need.
    _training("train/default", "Training on real text at `throughput`'s shape, killed and resumed"),
    check("kda", "fla-core's KDA kernels against float64", _LONG, share=0.03),
    check("resume", "A small bf16 run resumes, and `attnres eval` repeats its validation loss", 360, share=0.04),
    _warm_up(_twins("48b")[0], "warm_step", ("48b",), 0.07, "overhead-48b/*", "generation/*"),
    _warm_up(_twins("436m")[0], "warm_step", ("436m",), 0.05, "overhead-436m/*"),
    _warm_up(_FLA, "residual_path", ("fla", 256), 0.02, _FLA.name),
    _warm_up(_OURS, "residual_path", ("ours", 256), 0.02, _OURS.name, "overhead-48b/*"),
    _warm_up(_UNPADDED, "residual_path", ("unpadded", 256), 0.02, _UNPADDED.name, "overhead-48b/*"),
    *(_warm_up(_peer(name), "warm_peer", (name,), 0.1, f"throughput/{name}") for name in PEERS),
    # 2. The main figures.
    step("throughput/default", "Ours with AttnRes and AdamW", "optim=adamw"),
    step("throughput/tuned", "The same with every fast path", "optim=adamw", OPTIONAL_PATHS),
    *map(_peer, PEERS),
    *_twins("48b"),
    _OURS,
    _UNPADDED,
    _residual("prenorm", "The same for PreNorm"),
    _FLA,
    step("idle/4", "Ours with Muon and microbatches of 4. The fast paths are compared with it"),
    step("idle/4-tuned", "The same with every fast path", paths=OPTIONAL_PATHS),
    step("idle/1", "Microbatches of 1", "train.micro_batch=1"),
    step("idle/1-tuned", "The same with every fast path", "train.micro_batch=1", OPTIONAL_PATHS),
    row("tiles", "Both forms of the depth read's phase 1 with other tiles", "tiles:tiles"),
    check(
        "fast_paths", "The fused experts, weight gradients, chunked loss and largest logits against float64", 360, 0.3
    ),
    check("unpadded", "The unpadded depth kernels against float64", _LONG),
    check("graphs", "Training and a resume with CUDA graphs against the same without, in four layouts", _LONG, 0.6),
    *map(_alone, OPTIONAL_PATHS),
    step("fast-path/qk-clip", "The default with QK-clip, for `fused_max_logit` to be compared with", _QK_CLIP),
    check("fp8", "torch's FP8 products against float64, and a few steps of training against bf16", _LONG, 0.3),
    step("fast-path/fp8", "FP8 products alone", _FP8),
    step("fast-path/fp8-tuned", "FP8 with every fast path that it works with", _FP8, _FP8_PATHS),
    _training("train/tuned", "`train/default` with every fast path", OPTIONAL_PATHS),
    # 3. The remaining checks and rows.
    check("kernels", "The depth kernels against float64, and that two runs are bit-equal", 360),
    check("dropin", "The `AttnRes` module on the fused kernels, and the example for Megatron-Core", 360),
    check("recipe", "A bf16 run through a ramp and stages, with multi-token prediction, stopped and resumed", _LONG),
    check("experts", "Grouped products with empty and odd groups against float64"),
    check("attention", "GQA and MLA in bf16 against float64, with documents apart too, and which kernel each reaches"),
    check("generation", "Cached decoding with CUDA graphs against training's forward pass, and on two NCCL ranks", 360),
    check("layouts", "`attnres verify` on four NCCL ranks that share the card: TP, CP, EP and each schedule", 360, 0.6),
    check("overlap", "`verify` of each overlapped exchange, on four NCCL ranks that share the card", _LONG, 0.6),
    check("zero", "`verify` at each ZeRO stage, and resumed bf16 runs with offload", _LONG, 0.6, ("deepspeed",)),
    check("training", "Block and PreNorm in bf16, `plan`'s memory estimate, and shared ranks in bf16", _LONG, 1),
    Job("generation/decode", "Decoding against the PreNorm twin", f"{_MEASURES}:generation", ("decode",), _LONG),
    Job("generation/prefill", "Prefill against the PreNorm twin", f"{_MEASURES}:generation", ("prefill",), _LONG),
    *_twins("436m"),
    step("idle/2", "Microbatches of 2", "train.micro_batch=2"),
    step("idle/2-tuned", "The same with every fast path", "train.micro_batch=2", OPTIONAL_PATHS),
    _residual("liger", "The residual path with Liger's kernel", "liger_kernel"),
    _residual("fast-attnres", "The residual path with fast-attnres", "attnres"),
    row("residual-sizes", "The residual path at other widths, and Full AttnRes", "rows:residual_sizes"),
    # 4. Whether AttnRes helps. The size grows for as long as there is time.
    *(_paired(width, seed, arm) for seed in PAIRED_SEEDS for width in PAIRED_WIDTHS for arm in PAIRED_ARMS),
]
