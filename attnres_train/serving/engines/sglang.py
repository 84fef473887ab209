"""SGLang."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from attnres_train.huggingface.description import ENGINE_KEY
from attnres_train.huggingface.layout import FolderLayout
from attnres_train.huggingface.settings import block_size
from attnres_train.serving import gpu_routes
from attnres_train.serving.route import Obstacle, Served, needs, replacing_attention

_CHANNELS = 1024  # that its kernel for AttnRes mixes at a time. It leaves out a remainder, without an error
_MOST_SOURCES = 16


class _SGLang(gpu_routes.GPURoute):
    """What all its routes share."""

    engine = "sglang"
    head_widths = (64, 128, 256)
    flags: tuple[str, ...] = ()

    def command(self, served: Served, out: Path) -> str:
        return shlex.join(["python", "-m", "sglang.launch_server", "--model-path", str(out), *self.flags])


class FamilyClass(_SGLang, gpu_routes.FamilyClass):
    """Llama's, Qwen's or DeepSeek's."""


class KimiClass(_SGLang, gpu_routes.KimiClass):
    """Its class for Kimi Linear has no AttnRes, and that for K3's text model does."""

    class_name = "KimiK3LinearForCausalLM"

    def obstacles(self, served: Served) -> Iterator[Obstacle]:
        yield from super().obstacles(served)
        model = served.model
        if size := block_size(served.residual):
            hidden = max(1, round(model.hidden / _CHANNELS)) * _CHANNELS
            reason = f"its kernel for AttnRes is wrong at a width that is no multiple of {_CHANNELS:,}"
            yield from needs(served, reason, {"model.hidden": hidden})
            if 1 + math.ceil(model.sublayers / size) > _MOST_SOURCES:
                least = 2 * math.ceil(model.layers / (_MOST_SOURCES - 1))
                reason = f"its kernel for AttnRes mixes at most {_MOST_SOURCES} sources"
                yield Obstacle(reason, {"residual.block_size": least})

    def layout(self, served: Served) -> FolderLayout:
        """Only its class for the whole K3, with the vision tower, renames the experts' tensors."""
        return replace(super().layout(served), moe_module="mlp")


class TransformersBackend(_SGLang, gpu_routes.TransformersBackend):
    """It has no recurrent layers, and does not tell its attention kernels of a window."""

    flags = ("--trust-remote-code",)

    def applies(self, served: Served) -> bool:
        return "kda" not in served.model.kinds  # a smaller change keeps KDA, and reaches the Kimi class

    def obstacles(self, served: Served) -> Iterator[Obstacle]:
        yield from super().obstacles(served)
        yield from replacing_attention(served.model, "its transformers back end has no sliding window", {"swa": "gqa"})

    def settings(self, served: Served) -> dict[str, Any]:
        settings = super().settings(served)
        if "mla" in served.model.kinds:  # it sizes its cache of values by this key
            settings |= {"v_head_dim": settings["head_dim"], ENGINE_KEY: self.engine}
        # It would add shared experts once for each rank. Without a plan, it refuses tensor parallelism.
        if settings.get("num_shared_experts"):
            del settings["base_model_tp_plan"]
        return settings


ROUTES = (FamilyClass(), KimiClass(), TransformersBackend())
