"""The process of one job. It saves the figures as they come, and exits with 0 if the job has passed."""

import json
import os
import pickle
import sys
from pathlib import Path
from pkgutil import resolve_name

from attnres_train.files.disk import replace_text
from attnres_train.monitor.run_folder import without_nan
from benchmarks.gpu_queue.job import Figures

ORDER, FIGURES = "order.pickle", "figures.json"


def main(scratch: Path) -> int:
    job, context = pickle.loads((scratch / ORDER).read_bytes())
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each of its starts
    os.environ["FLA_CACHE_RESULTS"] = "0"  # or it would keep the tiles that won a crowded warm-up
    if context.is_rehearsal:
        os.environ["TRITON_INTERPRET"] = "1"
    found = resolve_name(job.target)(context, *job.arguments)
    figures: Figures = {}
    for name, value in found.items() if isinstance(found, dict) else found:
        figures[name] = value
        replace_text(scratch / FIGURES, json.dumps(without_nan(figures)))
    return int("error" in figures or not figures.get("passed", True))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
