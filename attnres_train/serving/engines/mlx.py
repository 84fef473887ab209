"""mlx-lm."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from attnres_train.huggingface.layout import SHIPPED, FolderLayout
from attnres_train.huggingface.settings import family_settings, kimi_settings, own_settings
from attnres_train.model.rope import Rope
from attnres_train.serving.kimi import SWIGLU_BETA, kimi_obstacles
from attnres_train.serving.route import FolderRoute, Obstacle, Served, guarded_for, needs, only_for

MODEL_FILE = SHIPPED / "attnres_mlx.py"


class _MLX(FolderRoute):
    """What all its routes share."""

    flags: tuple[str, ...] = ()

    def command(self, served: Served, out: Path) -> str:
        return shlex.join(["mlx_lm.server", "--model", str(out), *self.flags])


class FamilyClass(_MLX):
    """Its classes for Llama and Qwen leave out some keys, so they get only the models that need none of those."""

    name = "its class for that family"

    def applies(self, served: Served) -> bool:
        model = served.model
        is_plain = model.kinds == {"gqa", "dense"} and model.rope_scaling.rope_type == "default" and not model.out_bias
        fills_width = model.channels == model.hidden or not model.qkv_bias  # Qwen2's class has no head_dim
        return served.residual.name == "prenorm" and is_plain and fills_width and bool(family_settings(model, False))

    def layout(self, served: Served) -> FolderLayout:
        return FolderLayout(family_settings(served.model, False) or {})


class KimiClass(_MLX):
    """Its class for Kimi K3, which has a Metal kernel for AttnRes."""

    name = "its Kimi class"

    def obstacles(self, served: Served) -> Iterator[Obstacle]:
        yield from kimi_obstacles(served)
        moe = served.model.moe
        if "moe" in served.model.kinds:
            # It gives the experts of a group that it drops a score of 0, which can beat a negative bias.
            router = {"model.moe.score": "sigmoid", "model.moe.groups": 1, "model.moe.top_groups": 1}
            yield from needs(served, "its Kimi class has another router", router)
            if moe.top_k == 1 and moe.renormalise:
                yield Obstacle("its Kimi class does not renormalise a single expert", {"model.moe.top_k": 2})

    def layout(self, served: Served) -> FolderLayout:
        settings = kimi_settings(served.model, served.residual) | {"model_type": "kimi_k3"}
        settings |= {"tie_word_embeddings": served.model.tie_embeddings}
        if served.model.situ:  # nothing is rewritten, so our own import reads it too
            return FolderLayout(guarded_for("mlx", settings))
        settings |= {"hidden_act": "situ", "activation_situ_beta": SWIGLU_BETA}  # it has only SiTU
        return FolderLayout(only_for("mlx", settings))


class ModelFile(_MLX):
    """huggingface/shipped/attnres_mlx.py, which runs every model."""

    name = "the folder's model_file"
    flags = ("--trust-remote-code",)

    def layout(self, served: Served) -> FolderLayout:
        model = served.model
        widths = dict.fromkeys(sorted(model.kinds & {"gqa", "swa"}), model.head_dim)
        if "mla" in model.kinds and model.mla.rope:
            widths["mla"] = model.mla.shared_key_dim
        rotary = {
            "periods": {kind: _periods(model.rope, width) for kind, width in widths.items()},
            "amplitude": model.rope_scaling.amplitude,
            "mla_logit_factor": model.rope_scaling.mla_logit_factor if "mla" in widths else 1.0,
        }
        settings = own_settings(model, served.residual) | {"model_file": MODEL_FILE.name, "rotary": rotary}
        return FolderLayout(only_for("mlx", settings), (MODEL_FILE,))


def _periods(rope: Rope, width: int) -> list[float]:
    """For each pair of channels, the positions in which it turns by one radian. They include any scaling."""
    return [rope.base ** (2 * pair / width) / rope.slowdown(pair, width) for pair in range(width // 2)]


ROUTES = (FamilyClass(), KimiClass(), ModelFile())
