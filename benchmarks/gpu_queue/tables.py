"""The manual's tables of what ran where, from the committed results. `make docs` rewrites them."""

import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from attnres_parallel.runtime.errors import require
from benchmarks.gpu_queue.findings import findings
from benchmarks.gpu_queue.jobs import JOBS
from benchmarks.gpu_queue.results import Result, Results

# For the README: what it is, whether it has run on CPU ranks, and the jobs that show it on a GPU.
FEATURES = [
    ("Pipeline, tensor, expert and context parallelism against one process", "Yes", ["check/layouts"]),
    ("Exchanges that overlap with arithmetic", "Yes", ["check/overlap"]),
    ("The fused depth kernels", "In Triton's interpreter", ["check/kernels"]),
    ("Training in bf16, with GQA and experts", "Yes", ["check/training", "train/default"]),
    ("The optional fast paths", "All but CUDA graphs", ["train/tuned"]),
    ("FP8 through torch", "Rounded alike, multiplied in float32", ["check/fp8"]),
    ("Generating", "Yes", ["check/generation"]),
    ("MLA's attention", "Yes", ["check/attention"]),
    ("KDA", "Yes", ["check/kda"]),
    ("Resuming, and `eval`", "Yes", ["check/resume"]),
    ("DeepSpeed", "Yes", ["check/zero"]),
    ("Several nodes", "As network namespaces on one machine", []),
    ("Transformer Engine", "No: it needs a GPU", []),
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
    """Each page that has a generated table, as it should be."""
    tables = {
        root / "README.md": {"features": _features(results)},
        root / "docs" / "gpu-queue.md": {"jobs": _jobs(results), "findings": _findings(results)},
    }
    texts = {path: path.read_text() for path in tables}
    for path, own in tables.items():
        for name, table in own.items():
            begin, end = f"<!-- make docs: {name} -->\n", "<!-- end -->"
            before, _, rest = texts[path].partition(begin)
            require(end in rest, f"{path} lacks the lines {begin.strip()} and {end}, between which a table goes.")
            texts[path] = f"{before}{begin}\n{table}\n\n{end}{rest.partition(end)[2]}"
    return texts


def headline(result: Result) -> str:
    figures = result.figures
    parts = [form.format(figures[name]) for name, form in _HEADLINES.items() if figures.get(name) is not None]
    for case in figures.get("cases", []):  # of generation
        parts.append(f"{case['sequences']} x {case['prompt_tokens']:,} tokens {case['overhead']:+.1%}")
    return ", ".join(parts)


def _features(results: Results) -> str:
    rows = []
    for feature, on_cpu, jobs in FEATURES:
        verdicts = {job: result.status for job in jobs if (result := results.best_known(job)) and result.has_verdict}
        on_gpu = ", ".join(f"`{job}` {status}" for job, status in verdicts.items())
        rows.append([feature, on_cpu, on_gpu or "Never"])
    return _table(["Verified", "On CPU ranks", "[On one GPU](docs/gpu-queue.md#what-ran-where)"], rows)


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
