"""The queue, in its order. A job is a command: some tests, `attnres tune`, or a benchmark."""

from typing import NamedTuple

PEERS = {"megatron-core": "megatron", "torchtitan": "torchtitan", "transformers": "transformers"}  # and their modules
KDA_SECONDS = 400  # about what its kernels take to compile, for each number of heads
_MEASURE = "benchmarks.gpu_queue.measures {device} {text} {folder}"
_RECORD = "--out {folder}/figures.json {rehearse}"


class Job(NamedTuple):
    """`words` follow `python -m`. They may name what `tune` found, as {tuned} or {fast_paths}."""

    name: str
    words: str
    seconds: int  # an estimate. It starts only with this much of a piece left
    needs: str | None = None  # a module, without which it is skipped
    warm_up: str | None = None  # compiles its kernels at the start of a piece, beside the other warm-ups
    is_timed: bool = True  # and so waits for those
    keeps: tuple[str, ...] = ()  # files of its folder that are results
    has_kda: bool = False
    rehearses: bool = True

    @property
    def limit(self) -> int:
        """In seconds. Any job with KDA may be the first on its machine, and so the one that compiles it."""
        return max(3 * self.seconds, 2 * KDA_SECONDS if self.has_kda else 0)


def check(part: str, seconds: int, workers: int = 4, needs: str | None = None) -> Job:
    """Several workers compile at once, as far as the card's memory allows."""
    words = f"pytest tests/gpu/test_{part}.py -m {{tests}} -q --timeout=900 -n {{workers}} --maxprocesses={workers}"
    return Job(f"check/{part}", words, seconds, needs, is_timed=False)


def measured(name: str, call: str, seconds: int, needs: str | None = None, warms: bool = False) -> Job:
    words = f"{_MEASURE} {call}"
    return Job(name, words, seconds, needs, warm_up=f"{words} --warm-up" if warms else None)


def public_kernel(arm: str, seconds: int, module: str) -> Job:
    return measured(f"residual/{arm}", f"residual {arm}", seconds, module)._replace(rehearses=False)


def twins(model: str) -> list[Job]:
    """The first compiles KDA for this model. Twins follow each other, so that the card's clock drifts little."""
    return [
        measured(f"overhead-{model}/block", f"step {model} residual=block", KDA_SECONDS + 100),
        measured(f"overhead-{model}/prenorm", f"step {model} residual=prenorm", 100),
        measured(f"overhead-{model}/block-tuned", f"step {model} residual=block {{fast_paths}}", 150),
        measured(f"overhead-{model}/prenorm-tuned", f"step {model} residual=prenorm {{fast_paths}}", 100),
    ]


# These fit into the first piece.
HEADLINES = [
    Job("train/default", f"{_MEASURE} train", 180, is_timed=False),
    measured("throughput/default", "step 436m-gqa optim=adamw", 60, warms=True),
    measured("residual/ours", "residual ours", 25, warms=True),
    measured("residual/prenorm", "residual prenorm", 25),
    *(measured(f"throughput/{name}", f"peer {name}", 70, module, warms=True) for name, module in PEERS.items()),
]
_WITH_KDA = [
    check("kda", KDA_SECONDS + 100, workers=6),
    *twins("48b"),
    Job("generation", f"benchmarks.inference {_RECORD}", 450),
    *twins("436m"),
]
JOBS = [
    *HEADLINES,
    Job("tune", f"{_MEASURE} tune", 400, keeps=("config.yaml", "cluster.json", "trials.json")),
    measured("throughput/tuned", "step 436m-gqa optim=adamw {tuned}", 60),
    measured("train/tuned", "train {tuned}", 120),
    measured("residual/unpadded", "residual unpadded", 60),
    public_kernel("fla", 150, "fla"),
    check("kernels", 150, workers=8),
    check("experts", 90),
    check("attention", 45),
    check("layouts", 400),
    check("training", 300, workers=2),
    check("graphs", 300),
    check("fp8", 200),
    check("generation", 150),
    check("dropin", 90),
    check("zero", 400, workers=3, needs="deepspeed"),
    public_kernel("liger", 60, "liger_kernel"),
    public_kernel("fast-attnres", 150, "attnres"),
    Job("residual-sizes", f"benchmarks.speed residual-sizes --minutes 7 {_RECORD}", 430),
    Job("tiles", f"benchmarks.speed tiles --minutes 7 {_RECORD}", 430),
    *(job._replace(has_kda=True) for job in _WITH_KDA),
]

# One job's figure over another's, and its target.
RATIOS = [
    *(
        (f"throughput/{path}", f"throughput/{peer}", "tokens_per_second", "at least 1.25")
        for path in ("default", "tuned")
        for peer in PEERS
    ),
    ("residual/ours", "residual/prenorm", "busy_ms", "at most 2.1"),
    ("residual/unpadded", "residual/prenorm", "busy_ms", "at most 2.1"),
    ("residual/fla", "residual/ours", "busy_ms", "at least 3"),
    *(
        (f"overhead-{model}/block{path}", f"overhead-{model}/prenorm{path}", figure, f"at most {limit}")
        for model, step_limit in {"48b": 1.02, "436m": 1.03}.items()
        for path in ("", "-tuned")
        for figure, limit in {"step_ms": step_limit, "peak_gib": 1.05}.items()
    ),
]
