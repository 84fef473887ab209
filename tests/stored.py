"""The run that release 0.2 wrote: stopped at step 24, within a stage of longer samples, on tokens that all differ."""

import shutil
from pathlib import Path

RELEASE_0_2 = Path(__file__).parent / "fixtures" / "release_0.2"


def put_back(folder):
    """As if it had been trained in `folder`. Its two files with a whole path get the new one."""
    shutil.copytree(RELEASE_0_2, folder, dirs_exist_ok=True)
    (folder / "store" / "run_dir").write_text(f"{folder / 'run'}\n")
    (folder / "run" / "last_checkpoint").write_text(f"{folder / 'store' / 'step_00000024'}\n")
