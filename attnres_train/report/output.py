"""The report's folder."""

import json
import zlib
from pathlib import Path

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.files.disk import replace_bytes, replace_text, require_writable, writing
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
            f"{folder / name} is not from an earlier report, or has been changed, and would be overwritten. "
            "Choose another --out.",
        )

    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for path in [*folder.glob("*.png"), page_path]:
            if path.name in earlier:
                path.unlink(missing_ok=True)
        # First, so that the next report knows these files as its own even if this one is interrupted.
        contents = figures | {page_path.name: page.encode()}
        listed = {"figures": list(figures), "crc32": {name: zlib.crc32(data) for name, data in contents.items()}}
        replace_text(summary_path, json.dumps(as_json(comparison) | listed, indent=2) + "\n")
        for name, data in contents.items():
            replace_bytes(folder / name, data)
    return page_path


def _earlier_files(summary_path: Path) -> list[str]:
    """Those of an earlier report that nobody has changed since."""
    try:
        summary = json.loads(summary_path.read_bytes())
        if not {"format_version", "experiments", "figures"} <= summary.keys():
            return []
        if "crc32" not in summary:  # earlier releases recorded none
            return [summary_path.name, "index.html", *summary["figures"]]
        files = [path for path in summary_path.parent.iterdir() if path.name in summary["crc32"] and path.is_file()]
        unchanged = [path.name for path in files if zlib.crc32(path.read_bytes()) == summary["crc32"][path.name]]
        return [summary_path.name, *unchanged]
    except (FileNotFoundError, ValueError, TypeError, AttributeError):
        return []
