from dataclasses import dataclass

from attnres_train.config.typed import BelowOne


@dataclass(frozen=True)
class DataConfig:
    paths: tuple[str, ...] = ()
    val_paths: tuple[str, ...] = ()
    val_fraction: BelowOne = 0.01  # of each file's end; unused when there are `val_paths`
    separate_documents: bool = False
