"""From a model's name or folder to files on this machine."""

import filecmp
import re
import shutil
from pathlib import Path

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.files.disk import replace_text, writing

CONFIG = "config.json"
KEPT = "pretrained"  # the folder in `run.dir` with the config and companions of the model that the run began from
_COPIES = ".copies"  # in that folder: the names of the files that the run has put there
WEIGHTS = ("model*.safetensors", "model.safetensors.index.json")
TOKENIZER = (
    "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "merges.txt",
)  # fmt: skip
COMPANIONS = (*TOKENIZER, "chat_template.*", "generation_config.json")


def is_hub_name(name: str) -> bool:
    """Not if its first part is a folder here: that is a path with a typo."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).parent.exists()


def locate(key: str, name: str, with_weights: bool) -> Path:
    """A folder with config.json. Only what the Hub's cache lacks is downloaded."""
    if not is_hub_name(name):
        require(
            Path(name, CONFIG).is_file(),
            f"{key}={name} is neither a checkpoint, nor a run with one, nor a Hugging Face folder with a {CONFIG}. "
            "Correct the path.",
        )
        return Path(name)
    import huggingface_hub

    try:
        folder = Path(huggingface_hub.hf_hub_download(name, CONFIG)).parent
        if with_weights:  # of that very revision
            huggingface_hub.snapshot_download(name, revision=folder.name, allow_patterns=[*WEIGHTS, *COMPANIONS])
    except Exception as error:  # its HTTP client has errors of its own
        raise InputError(
            f"{key}={name} is no folder here, and the Hugging Face Hub does not give it: {error}\nCorrect the name, "
            "run `hf auth login` for a gated model, or download it elsewhere and give its folder."
        ) from None
    return folder


def files_in(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def keep_companions(folder: Path | None, run_dir: Path) -> None:
    """So that an export has them when the folder has gone. What an earlier attempt kept goes, and nothing else."""
    kept = run_dir / KEPT
    if folder and folder.resolve() == kept.resolve():
        return
    wanted = {path.name: path for path in files_in(folder, (CONFIG, *COMPANIONS))} if folder else {}
    listing = kept / _COPIES
    with writing(kept):
        copies = listing.read_text(encoding="utf-8").splitlines() if listing.exists() else []
        for path in files_in(kept, (CONFIG, *COMPANIONS)):
            require(
                path.name in copies or (path.name in wanted and filecmp.cmp(path, wanted[path.name], shallow=False)),
                f"{path} is not this run's, which keeps the files of the model that it begins from in {kept}. "
                "Move that folder, or choose another run.dir.",
            )
        for path in files_in(kept, (CONFIG, *COMPANIONS)):
            if path.name in copies:
                path.unlink()
        missing = [name for name in wanted if not (kept / name).exists()]
        if missing or copies:
            kept.mkdir(parents=True, exist_ok=True)
            replace_text(listing, "".join(f"{name}\n" for name in missing))
        for name in missing:
            shutil.copyfile(wanted[name], kept / name)
