"""Keeps secrets from the environment out of files, logs and services.

In the arguments of a user's class, `${oc.env:NAME}` stays in the configuration as written, and is resolved only where
the class is built. So nothing that stores or prints a configuration can give its value away. The values of our own
keys must be stored for a run to be read again, so those refuse a credential.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from attnres_parallel.runtime.errors import InputError

_REFERENCE = re.compile(r"\$\{oc\.env:([\w.-]+)(?:,'[^']*')?\}")
_DECODED = re.compile(r"\$\{oc\.decode:.*\}")
_CREDENTIAL = re.compile(r"(?i)secret|passw(or)?d|credential|webhook|(token|key|auth|_pass|_pat)_?\d*$")
_PASSWORD_IN_URL = re.compile(r"://[^/]*:[^/]*@|://.*\?\w+=")
_SHORTEST = 6  # characters. Shorter values would be found in any text

# The variables that this process has read for a user's class, and those that it has read for keys of ours.
_private: set[str] = set()
_public: set[str] = set()


def resolved(values: Mapping[str, Any], is_argument: Callable[[str], bool]) -> dict[str, Any]:
    """Resolves interpolations, except that the keys for which `is_argument` holds keep their references."""
    real: Any = OmegaConf.to_container(OmegaConf.create(dict(values)), resolve=True, throw_on_missing=True)
    marked = _map_text(values, lambda text: re.sub(r"\$\{\s*oc\.(env|decode)\s*:", r"${attnres.\1:", text))
    shadow = OmegaConf.create(marked) if "${" in repr(values) else real  # which is slow to create

    def settle(value: Any, parent: Any, name: Any, key: str) -> Any:
        written = None
        with suppress(OmegaConfBaseException, LookupError, TypeError):  # a variable may be part of a key's name
            written = parent[name]
        names = _REFERENCE.findall(written) if isinstance(written, str) else []
        if names:
            return _settled(key, value, str(written), names, is_argument(key))
        if isinstance(value, dict):
            return {child: settle(item, written, child, f"{key}.{child}") for child, item in value.items()}
        if isinstance(value, list):
            return [settle(item, written, number, f"{key}.{number}") for number, item in enumerate(value)]
        return _typed(key, value, is_argument(key)) if isinstance(value, str) else value

    return {name: settle(value, shadow, name, str(name)) for name, value in real.items()}


def _settled(key: str, value: Any, written: str, names: list[str], is_argument: bool) -> Any:
    credentials = [name for name in names if _CREDENTIAL.search(name) and name in os.environ]
    is_set = any(name in os.environ for name in names)
    if is_argument and is_set and (credentials or isinstance(value, str | dict)):  # a number is part of what the run is
        _private.update(names)
        return written
    if credentials and key.startswith("wandb."):
        return written
    if credentials or (is_set and _PASSWORD_IN_URL.search(str(value))):
        raise _would_be_stored(key, (credentials or names)[0])
    _public.update(name for name in names if name in os.environ and not is_argument)
    return value


def _typed(key: str, text: str, is_argument: bool) -> Any:
    """For a text without a reference, in which a shell may have put the value of $MY_TOKEN."""
    if is_argument or key.startswith("wandb."):
        return concealed(text)
    if _PASSWORD_IN_URL.search(text) and (names := _REFERENCE.findall(concealed(text))):
        raise _would_be_stored(key, names[0])
    return text


def _would_be_stored(key: str, variable: str) -> InputError:
    return InputError(
        f"{key} takes a credential from ${variable}, and a run stores this key in its files. Give a store its "
        "credentials through its own variables, such as AWS_* or FSSPEC_*. If this is no secret, use a variable with "
        "another name."
    )


def has_reference(values: Any) -> bool:
    return bool(_REFERENCE.search(str(values)))


def revealed(values: Any) -> Any:
    """Nested values, with their references resolved."""

    def reveal(text: str) -> Any:
        if not (names := _REFERENCE.findall(text)):
            return text
        _private.update(names)
        if _DECODED.fullmatch(text):
            return _evaluated(text)
        return _REFERENCE.sub(lambda found: str(_evaluated(found[0])), text)

    return _map_text(values, reveal, with_names=True)


def _evaluated(text: str) -> Any:
    try:
        return OmegaConf.to_container(OmegaConf.create([text]), resolve=True)[0]  # type: ignore[index]
    except OmegaConfBaseException:
        raise InputError(f"The configuration has {text}, which cannot be resolved. Set that variable.") from None


def concealed(values: Any) -> Any:
    """Text or nested values, with a reference in the place of each secret."""
    names = [name for name in os.environ if name in _private - _public or _is_credential(name)]
    by_value = {os.environ[name]: name for name in sorted(names, key=lambda name: (name in _private, name))}
    secrets = sorted((value for value in by_value if len(value) >= _SHORTEST), key=len, reverse=True)
    if not secrets:
        return values
    pattern = re.compile("|".join([_REFERENCE.pattern, *map(re.escape, secrets)]))

    def reference(found: re.Match[str]) -> str:
        return f"${{oc.env:{by_value[found[0]]}}}" if found[0] in by_value else found[0]

    return _map_text(values, lambda text: pattern.sub(reference, text), with_names=True)


def _is_credential(name: str) -> bool:
    """Unless a configuration reads it, only a value that is unlike a word or a path counts."""
    value = os.environ[name]
    return bool(_CREDENTIAL.search(name)) and not value.startswith("/") and (len(value) > 12 or not value.isalpha())


@contextmanager
def concealing_errors() -> Iterator[None]:
    """Whatever prints or records an error that leaves this block finds no secret in it, or in its causes."""
    try:
        yield
    except BaseException as error:
        cause: BaseException | None = error
        while cause:
            if concealed(text := str(cause)) != text:
                cause.args = (concealed(text),)
                if isinstance(cause, OSError):
                    cause.strerror, cause.filename = concealed([cause.strerror, cause.filename])
            cause = cause.__cause__ or cause.__context__
        raise


def escaped(values: Any) -> Any:
    """For a YAML file, in which any `${` but a reference's would be resolved a second time."""

    def escape(text: str) -> str:
        return re.sub(r"(\\*)\$\{(?!oc\.(env|decode):)", r"\1\1\\${", text)

    return _map_text(values, escape)


def _map_text(values: Any, change: Callable[[str], Any], with_names: bool = False) -> Any:
    if isinstance(values, Mapping):
        return {
            _map_text(name, change) if with_names else name: _map_text(value, change, with_names)
            for name, value in values.items()
        }
    if isinstance(values, list | tuple):
        return [_map_text(value, change, with_names) for value in values]
    return change(values) if isinstance(values, str) else values


def _env_reference(name: str, *default: Any) -> str:
    if has_reference(default):  # of a chain of variables, the one that is used stays
        return f"${{oc.env:{name}}}" if name in os.environ else str(default[0])
    return f"${{oc.env:{name}" + "".join(f",'{fallback}'" for fallback in default) + "}"


OmegaConf.register_new_resolver("attnres.env", _env_reference, replace=True)
OmegaConf.register_new_resolver("attnres.decode", lambda text: f"${{oc.decode:{text}}}", replace=True)
