"""transformers, which runs every model that can be exported."""

import shlex
from pathlib import Path

from attnres_train.huggingface.layout import TRANSFORMERS_CODE, FolderLayout
from attnres_train.huggingface.settings import (
    family_settings,
    is_in_kimi_convention,
    kimi_settings,
    own_settings,
    with_own_code,
)
from attnres_train.serving.route import FolderRoute, Served

_GENERATE = (
    "import sys, transformers; "
    'print(transformers.pipeline("text-generation", sys.argv[1], trust_remote_code=True)(sys.argv[2]))'
)


class OwnClass(FolderRoute):
    """A PreNorm model of an open family, or in Kimi Linear's convention."""

    name = "a class of its own"

    def applies(self, served: Served) -> bool:
        is_kimi = is_in_kimi_convention(served.model, served.residual)
        return served.residual.name == "prenorm" and bool(
            is_kimi or family_settings(served.model, served.has_router_bias)
        )

    def layout(self, served: Served) -> FolderLayout:
        family = family_settings(served.model, served.has_router_bias)
        return FolderLayout(family or kimi_settings(served.model, served.residual))

    def command(self, served: Served, out: Path) -> str:
        return shlex.join(["transformers", "serve", str(out)])


class ShippedCode(FolderRoute):
    """The code in huggingface/shipped/. It reads Kimi Linear's keys too, which other programs know."""

    name = "the folder's code, with trust_remote_code=True"
    # `transformers serve` looks up the class in its own package, even with --trust-remote-code.
    invitation = "`transformers serve` cannot load it, so to serve it, export --for another engine. Try it with"

    def layout(self, served: Served) -> FolderLayout:
        describe = kimi_settings if is_in_kimi_convention(served.model, served.residual) else own_settings
        return FolderLayout(with_own_code(describe(served.model, served.residual)), TRANSFORMERS_CODE)

    def command(self, served: Served, out: Path) -> str:
        return shlex.join(["python", "-c", _GENERATE, str(out), "Once upon"])


ROUTES = (OwnClass(), ShippedCode())
