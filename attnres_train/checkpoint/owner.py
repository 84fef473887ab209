"""One store of checkpoints has one writer. A second would resume from the first's checkpoints, and prune them."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.checkpoint import places
from attnres_train.files.disk import replace_text, unreadable, writing
from attnres_train.files.last_checkpoint import FOLDER, has_saved, last_saved
from attnres_train.files.remote import AnyPath

OWNER = "owner.json"  # in a store that lies outside its run's folder
_OWNER_IN_VERSION_1 = "run_dir"  # which held only the folder's path


@dataclass(frozen=True)
class Owner:
    """A run folder, told from its copies by the file system's own facts."""

    store: str
    run_dir: str
    id: str
    inode: int  # of the folder, since a copy made of links shares those of the files
    changed_ns: int | None  # of `run.json`, unless that is so shared

    @classmethod
    def of(cls, run_dir: Path, store: AnyPath) -> "Owner":
        path = run_dir / "run.json"
        facts = path.lstat()
        changed_ns = facts.st_ctime_ns if facts.st_nlink == 1 else None
        run_id = json.loads(path.read_bytes())["id"]
        return cls(str(_resolved(store)), str(run_dir.absolute()), run_id, run_dir.stat().st_ino, changed_ns)

    def is_same_run(self, other: "Owner") -> bool:
        # A copy differs in both. `chown` changes only the time, and some file systems number their files anew.
        is_same_folder = self.inode == other.inode or bool(self.changed_ns and self.changed_ns == other.changed_ns)
        is_copied_store = self.store != other.store
        return self.id == other.id and (is_same_folder or is_copied_store)


def require_owner(store: AnyPath, run_dir: Path) -> None:
    """Refuses a store that another run, or the original of this copy, writes to."""
    if _lies_within(store, run_dir):
        return
    place = _resolved(store)
    if isinstance(place, Path) and place.name == FOLDER and (place.parent / "run.json").exists():
        raise InputError(f"{store} belongs to the run in {place.parent}. Give each run its own checkpoint.dir.")
    this_run = Owner.of(run_dir, store)
    file = store / OWNER
    if (text := _read(file)) is not None:
        try:
            owner = Owner(**json.loads(text))
        except (ValueError, TypeError):
            raise InputError(f"{file} is damaged, or another program's. Delete it, or change checkpoint.dir.") from None
        owners_folder = owner.run_dir
        is_own = owner.is_same_run(this_run)
    elif (text := _read(file := store / _OWNER_IN_VERSION_1)) is not None:
        owners_folder = text.strip()
        has_moved = not has_saved(Path(owners_folder)) or Path(owners_folder).samefile(run_dir)
        last = last_saved(run_dir)
        is_own = last is not None and (owners_folder == this_run.run_dir or (has_moved and last.parent == store))
    else:
        return
    require(
        is_own or (owners_folder == this_run.run_dir and not places.newest_first(store)),
        f"{store} belongs to the run in {owners_folder}, and run.dir={run_dir} is a copy of that folder or another "
        "run. To branch off, give a new run.dir and checkpoint.dir, with checkpoint.fork_from. If that run has moved "
        f"here for good, delete {file}.",
    )


def claim(store: AnyPath, run_dir: Path) -> None:
    if _lies_within(store, run_dir):
        return
    with writing(store):
        if isinstance(store, Path):
            store.mkdir(parents=True, exist_ok=True)
        replace_text(store / OWNER, json.dumps(asdict(Owner.of(run_dir, store))) + "\n")
        if (store / _OWNER_IN_VERSION_1).exists():
            (store / _OWNER_IN_VERSION_1).unlink()


def _lies_within(store: AnyPath, run_dir: Path) -> bool:
    return _resolved(store) == run_dir.resolve() / FOLDER


def _resolved(store: AnyPath) -> AnyPath:
    if isinstance(store, Path) or store.url.startswith("file://"):
        return Path(str(store).removeprefix("file://")).resolve()
    return store


def _read(file: AnyPath) -> str | None:
    try:
        with suppress(FileNotFoundError):
            return file.read_bytes().decode(errors="replace")
    except OSError as error:
        raise unreadable(file, error) from None
    return None
