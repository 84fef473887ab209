"""What the jobs' figures say together: the ratios that have targets, and which fast paths to make the default."""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

from benchmarks.gpu_queue.jobs import OPTIONAL_PATHS, PAIRED_ARMS, PAIRED_SEEDS, PAIRED_WIDTHS, PEERS
from benchmarks.gpu_queue.results import Result

Find = Callable[[str], Result | None]  # a job's result, by its name


class Tolerance(NamedTuple):
    """Relative, at every step."""

    losses: float
    grad_norms: float


# Both forms round to bf16 in other places, and now and then that sends a token to another expert.
# On random tokens even another model's loss is close, so its bound is tight.
BF16 = Tolerance(losses=1e-4, grad_norms=2e-2)
FP8 = Tolerance(losses=1e-2, grad_norms=1e-1)


class Ratio(NamedTuple):
    """One job's figure over another's."""

    above: str
    below: str
    figure: str
    target: str


class Candidate(NamedTuple):
    """A form of the step that could become the default."""

    job: str
    default: str = "idle/4"
    checks: tuple[str, ...] = ("train/tuned",)  # the jobs that must have passed too
    tolerance: Tolerance = BF16


RATIOS = [
    *(
        Ratio(f"throughput/{path}", f"throughput/{peer}", "tokens_per_second", "at least 1.25")
        for path, peer in product(("default", "tuned"), PEERS)
    ),
    *(
        Ratio(f"overhead-{model}/block{path}", f"overhead-{model}/prenorm{path}", figure, f"at most {limit}")
        for model, step_limit in {"48b": 1.02, "436m": 1.03}.items()
        for path in ("", "-tuned")
        for figure, limit in {"step_ms": step_limit, "peak_gib": 1.05}.items()
    ),
    Ratio("residual/ours", "residual/prenorm", "busy_ms", "at most 2.1"),
    Ratio("residual/unpadded", "residual/prenorm", "busy_ms", "at most 2.1"),
    Ratio("residual/fla", "residual/ours", "busy_ms", "at least 3"),
]
PATH_CHECKS = {
    "chunked_loss": "check/fast_paths",
    "cuda_graphs": "check/graphs",
    "fused_experts": "check/fast_paths",
    "fused_max_logit": "check/fast_paths",
    "fused_wgrad": "check/fast_paths",
    "unpadded_read": "check/unpadded",
}
CANDIDATES = [
    *(
        Candidate(
            f"fast-path/{path}",
            "fast-path/qk-clip" if path == "fused_max_logit" else "idle/4",
            ("train/tuned", PATH_CHECKS[path]),
        )
        for path in OPTIONAL_PATHS
    ),
    Candidate("idle/4-tuned", checks=("train/tuned", *dict.fromkeys(PATH_CHECKS.values()))),
    Candidate("fast-path/fp8", checks=("check/fp8",), tolerance=FP8),
    Candidate("fast-path/fp8-tuned", "idle/4-tuned", ("check/fp8", "train/tuned"), FP8),
]


def findings(find: Find) -> Iterator[tuple[str, str]]:
    """What is compared, and what came of it. Only results of one source and one kind of card are compared."""
    for ratio in RATIOS:
        if pair := _comparable(find(ratio.above), find(ratio.below)):
            above, below = (result.figures.get(ratio.figure) for result in pair)
            if above and below:
                text = f"{above / below:.3f}; the target is {ratio.target}{_caveats(*pair)}"
                yield f"`{ratio.above}` / `{ratio.below}`, {ratio.figure}", text
    for candidate in CANDIDATES:
        if pair := _comparable(find(candidate.job), find(candidate.default)):
            yield f"`{candidate.job}` against `{candidate.default}`", judge(candidate, *pair, find)
    for width, seed, arm in product(PAIRED_WIDTHS, PAIRED_SEEDS, list(PAIRED_ARMS)[1:]):
        runs = f"paired/{width}/seed{seed}"
        if pair := _comparable(find(f"{runs}/{arm}"), find(f"{runs}/prenorm")):
            difference = pair[0].figures["val_loss"] - pair[1].figures["val_loss"]
            yield f"`{runs}/{arm}` less PreNorm", f"{difference:+.4f} nats of validation loss"


def judge(candidate: Candidate, own: Result, default: Result, find: Find) -> str:
    """Faster means by more than either's spread."""
    errors = Tolerance(*(_largest_error(own.figures[name], default.figures[name]) for name in Tolerance._fields))
    saved_ms = default.figures["step_ms"] - own.figures["step_ms"]
    unmet = [name for name in candidate.checks if not _comparable(own, find(name))]
    if any(error > limit for error, limit in zip(errors, candidate.tolerance, strict=True)):
        verdict = "Wrong"
    elif saved_ms <= max(own.figures["spread_ms"], default.figures["spread_ms"]):
        verdict = "Right, not faster"
    elif unmet:
        verdict = f"Right and faster, but {', '.join(unmet)} must pass too"
    else:
        verdict = "Promote"
    ratio = own.figures["step_ms"] / default.figures["step_ms"]
    agreement = f"loss off by {errors.losses:.0e}, gradient norm by {errors.grad_norms:.0e}"
    return f"{verdict}: {ratio:.3f} x the time, {agreement}{_caveats(own, default)}"


def _largest_error(found: list[float | None], expected: list[float | None]) -> float:
    """A figure that was not finite is stored as null."""
    return max(abs(a / b - 1) if a and b else math.inf for a, b in zip(found, expected, strict=True))


def _comparable(first: Result | None, second: Result | None) -> tuple[Result, Result] | None:
    if not (first and second and first.status == second.status == "passed"):
        return None
    is_alike = first.source == second.source and first.machine["card"] == second.machine["card"]
    return (first, second) if is_alike else None


def _caveats(first: Result, second: Result) -> str:
    text = ". Measured on two cards" if first.machine.get("card_id") != second.machine.get("card_id") else ""
    return text + (". It lacked Transformer Engine" if second.figures.get("transformer_engine") is False else "")
