"""From a model's name or folder to files on this machine."""

import re
from pathlib import Path

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.data.tokenizer_files import CONFIG, KEPT, PATTERNS, Files, read_folder, write_folder
from attnres_train.files.disk import replace_text, writing
from attnres_train.huggingface.megatron.checkpoint import find_iteration

_COPIES = ".copies"  # in `KEPT`: the names of the files that the run has put there
ADAPTER = "adapter_config.json"  # of PEFT
WEIGHTS = ("model*.safetensors", "model.safetensors.index.json")


def is_hub_name(name: str) -> bool:
    """Not if its first part is a folder here: that is a path with a typo."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).parent.exists()


def locate(key: str, name: str, with_weights: bool) -> Path:
    """Returns a folder with config.json, or a Megatron checkpoint. Only what the Hub's cache lacks is downloaded."""
    if not is_hub_name(name):
        if iteration := find_iteration(Path(name)):
            return iteration
        require(
            not Path(name, ADAPTER).is_file(),
            f"{name} holds a PEFT adapter, which would be left out. Load it in PEFT, and save the result of "
            "merge_and_unload() in a new folder.",
        )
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
            huggingface_hub.snapshot_download(name, revision=folder.name, allow_patterns=[*WEIGHTS, *PATTERNS])
    except Exception as error:  # its HTTP client has errors of its own
        raise InputError(
            f"{key}={name} is no folder here, and the Hugging Face Hub does not give it: {error}\nCorrect the name, "
            "run `hf auth login` for a gated model, or download it elsewhere and give its folder."
        ) from None
    return folder


def keep_originals(wanted: Files, run_dir: Path) -> None:
    """Shows an open model's settings and tokenizer in a run. What an earlier attempt kept goes, and nothing else."""
    kept = run_dir / KEPT
    listing = kept / _COPIES
    with writing(kept):
        copies = listing.read_text(encoding="utf-8").splitlines() if listing.exists() else []
        present = read_folder(kept)
        for name, content in present.items():
            require(
                name in copies or wanted.get(name) == content,
                f"{kept / name} is not this run's, which keeps the files of the model that it begins from in {kept}. "
                "Move that folder, or choose another run.dir.",
            )
        if present == wanted:
            return
        for name in present.keys() & copies:
            (kept / name).unlink()
        missing = {name: content for name, content in wanted.items() if not (kept / name).exists()}
        kept.mkdir(parents=True, exist_ok=True)
        replace_text(listing, "".join(f"{name}\n" for name in missing))
        write_folder(missing, kept)
