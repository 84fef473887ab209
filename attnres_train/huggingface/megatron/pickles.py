"""Reads pickles without running them. Every class or function that one names becomes an inert `Record`."""

import io
import pickle
import zipfile
from typing import Any


class Record:
    """What an object was built from: its constructor's arguments, and its attributes."""

    name = ""

    def __new__(cls, *arguments: Any, **_: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments, record.fields = arguments, {}
        return record

    def __init__(self, *_: Any, **__: Any) -> None:
        self.arguments: tuple[Any, ...]
        self.fields: dict[Any, Any]

    def __setstate__(self, state: Any) -> None:
        self.fields |= state if isinstance(state, dict) else {}

    def __setitem__(self, key: Any, value: Any) -> None:
        self.fields[key] = value

    def extend(self, _: Any) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    """It imports nothing."""

    def find_class(self, module: str, name: str) -> type[Record]:
        return type("Record", (Record,), {"name": f"{module}.{name}"})

    def persistent_load(self, _: Any) -> None:
        """torch keeps its tensors' values outside the pickle."""


def unpickled(content: bytes) -> Any:
    return _Unpickler(io.BytesIO(content)).load()


def torch_unpickled(content: bytes) -> Any:
    """Reads what `torch.save` wrote."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        return unpickled(archive.read(name))
