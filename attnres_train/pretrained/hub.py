"""From a model's name or folder to files on this machine."""

import re
import shutil
from pathlib import Path

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.files.disk import writing

CONFIG = "config.json"
KEPT = "pretrained"  # the folder in `run.dir` with the config and companions of the model that the run began from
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


def keep_companions(folder: Path, run_dir: Path) -> None:
    """So that an export has them when the folder has gone. What an earlier attempt kept goes."""
    kept = run_dir / KEPT
    if folder.resolve() == kept.resolve():
        return
    with writing(kept):
        for path in files_in(kept, (CONFIG, *COMPANIONS)):
            path.unlink()
        for path in files_in(folder, (CONFIG, *COMPANIONS)):
            kept.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, kept / path.name)
