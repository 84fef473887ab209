"""The manual's tables of what ran where, from the committed results. `make docs` rewrites them."""

import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from attnres_parallel.runtime.errors import require
from benchmarks.gpu_queue.findings import findings
from benchmarks.gpu_queue.jobs import JOBS
from benchmarks.gpu_queue.results import Result, Results

# What it is, what has run without a GPU, and the jobs that show it on one.
FEATURES = [
    ("Pipeline, tensor, expert and context parallelism against one process", "Yes", ["check/layouts"]),
    ("Communication that overlaps with computation", "Yes", ["check/overlap"]),
    ("The fused depth kernels", "In Triton's interpreter, and compiled for sm_90", ["check/kernels"]),
    ("Training in bf16, with GQA and experts", "Yes", ["check/training", "train/default"]),
    ("MLA's attention", "Yes", ["check/attention"]),
    ("KDA", "Yes", ["check/kda"]),
    ("The optional fast paths", "Yes, with CUDA graphs simulated", ["train/tuned"]),
    ("FP8 through torch", "Rounded alike, multiplied in float32", ["check/fp8"]),
    ("Transformer Engine", "No: it needs a GPU", []),
    ("DeepSpeed", "Yes", ["check/zero"]),
    ("Resuming, and `eval`", "Yes, also after kills", ["check/resume"]),
    ("Stages, batch ramps, multi-token prediction and z-losses", "Yes", ["check/recipe"]),
    ("Object storage", "Against a local SeaweedFS server", []),
    ("Open models", "Small random ones of each family, and SmolLM2-135M", []),
    ("Generating", "Yes", ["check/generation"]),
    ("Exports", "In transformers, but not in vLLM", []),
    ("The drop-ins", "Yes, but not inside Megatron-LM's own training script", ["check/dropin"]),
    ("Speed beside other trainers", "Yes", ["throughput/default"]),
    ("torch 2.16, whose pipeline uses `nccl-lazy`", "`make install-check`, with megatron-core 0.21", []),
    ("`torchrun.sh`", "Yes, with a killed worker, and SIGTERM during a slow save", []),
    ("Several nodes", "As two network namespaces (`benchmarks.two_nodes`); no network file system", []),
    ("`slurm.sbatch`", "On one node of Slurm 22.05, with a requeue and `scancel`; pyxis and arrays on stand-ins", []),
    ("`kubernetes.yaml`", "Validated against the schemas of 1.31 and 1.37; no cluster", []),
    ("The Dockerfiles", "Linted, and the CPU image's `pip` steps run; neither is built", []),
]
_HEADLINES = {
    "tokens_per_second": "{:,} tokens/s",
    "mfu": "{:.1%} MFU",
    "step_ms": "{:.1f} ms",
    "idle": "{:.1%} idle",
    "peak_gib": "{:.1f} GiB",
    "val_loss": "validation loss {:.4f}",
    "summary": "{}",
}


def pages(root: Path, results: Results) -> dict[Path, str]:
    """Each page that has generated tables, as it should be."""
    path = root / "docs" / "hardware.md"
    text = path.read_text()
    for name, table in {"features": _features, "jobs": _jobs, "findings": _findings}.items():
        begin, end = f"<!-- make docs: {name} -->\n", "<!-- end -->"
        before, _, rest = text.partition(begin)
        require(end in rest, f"{path} lacks the lines {begin.strip()} and {end}, between which a table goes.")
        text = f"{before}{begin}\n{table(results)}\n\n{end}{rest.partition(end)[2]}"
    return {path: text}


def headline(result: Result) -> str:
    figures = result.figures
    parts = [form.format(figures[name]) for name, form in _HEADLINES.items() if figures.get(name) is not None]
    for case in figures.get("cases", []):  # of generation
        parts.append(f"{case['sequences']} x {case['prompt_tokens']:,} tokens {case['overhead']:+.1%}")
    return ", ".join(parts)


def _features(results: Results) -> str:
    rows = []
    for feature, on_cpu, jobs in FEATURES:
        known = [(job, result) for job in jobs if (result := results.best_known(job)) and result.has_verdict]
        on_gpu = ", ".join(f"`{job}` {result.status} on {result.machine['card']}" for job, result in known)
        rows.append([feature, on_cpu, on_gpu or "Never"])
    return _table(["Part", "On CPUs", "On one GPU"], rows)


def _jobs(results: Results) -> str:
    rows = []
    never = []
    for job in (job for job in JOBS if not job.warms):
        if result := results.best_known(job.name):
            outcome = ". ".join(filter(None, [result.status.capitalize(), headline(result)]))
            versions = result.machine["versions"]
            where = f"{result.machine['card']}, torch {versions['torch']}, Triton {versions.get('triton')}"
            rows.append([f"`{job.name}`", job.about, outcome, where, f"{result.source}, {result.date[:10]}"])
        else:
            never.append(job.name)
    table = _table(["Job", "What it runs", "Result", "On", "Source"], rows)
    rest = textwrap.fill(f"Never run on a GPU: {_by_group(never)}.", 120, break_on_hyphens=False)
    return f"{table}\n\n{rest}" if never else table


def _by_group(names: Sequence[str]) -> str:
    """A name, or `GROUP/*` for a whole group."""
    shown = []
    for name in names:
        group = [job.name for job in JOBS if job.name.partition("/")[0] == name.partition("/")[0]]
        shown.append(f"`{name.partition('/')[0]}/*`" if len(group) > 1 and set(group) <= set(names) else f"`{name}`")
    return ", ".join(dict.fromkeys(shown))


def _findings(results: Results) -> str:
    rows = list(findings(results.best_known))
    return _table(["Compared", "Finding"], rows) if rows else "No comparison has run on a GPU."


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
