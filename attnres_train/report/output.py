"""The report's folder."""

import json
from pathlib import Path

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.files.disk import replace_text, require_writable, writing
from attnres_train.report.comparison import Comparison, as_json
from attnres_train.report.page import render_page
from attnres_train.report.pictures import draw


def write_report(comparison: Comparison, folder: Path) -> Path:
    """Returns the page's path. Everything is drawn before anything is written."""
    summary_path, page_path = folder / "report.json", folder / "index.html"
    require_writable(folder, f"--out {folder}")
    try:
        earlier = _earlier_files(summary_path)
    except OSError as error:
        raise InputError(f"--out {folder} cannot be used: {error.strerror}. Choose another folder.") from None
    pictures = draw(comparison)
    page = render_page(comparison, pictures)
    figures = {picture.file_name: picture.png for picture in pictures}
    for name in (summary_path.name, page_path.name, *figures):
        require(
            name in earlier or not (folder / name).exists(),
            f"{folder / name} is not from an earlier report, and would be overwritten. Choose another --out.",
        )

    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.glob("*.png"):
            if path.name in earlier:
                path.unlink()
        # First, so that the next report knows these files as its own even if this one is interrupted.
        replace_text(summary_path, json.dumps(as_json(comparison) | {"figures": list(figures)}, indent=2) + "\n")
        for name, png in figures.items():
            (folder / name).write_bytes(png)
        replace_text(page_path, page)
    return page_path


def _earlier_files(summary_path: Path) -> list[str]:
    try:
        return [summary_path.name, "index.html", *json.loads(summary_path.read_bytes())["figures"]]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return []
