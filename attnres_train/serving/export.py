"""Writes a trained model in the form that one engine loads."""

from pathlib import Path

from attnres_parallel.runtime.errors import InputError
from attnres_train.checkpoint.trained import Trained
from attnres_train.huggingface.export import write_model
from attnres_train.huggingface.settings import require_exportable
from attnres_train.huggingface.weights import Weights
from attnres_train.serving.advice import refusal, route_for
from attnres_train.serving.engines import ENGINES
from attnres_train.serving.engines.llama_cpp import Architecture
from attnres_train.serving.route import FolderRoute, Served


def export(trained: Trained, out: Path, engine: str, dtype: str, tokenizer_choice: str | None) -> str:
    """Returns the advice on how to serve it."""
    config = trained.config
    require_exportable(config, trained.path)
    tokenizer = trained.tokenizer(tokenizer_choice)
    weights = Weights(trained)
    served = Served(config.model, config.residual, weights.has_router_bias)
    route = route_for(engine, served)
    if route is None:
        able = ", ".join(name for name in ENGINES if route_for(name, served))
        raise InputError(
            f"{engine} cannot serve {trained.path}: {refusal(engine, served)}\n"
            f"These weights can be exported for: {able}."
        )
    if isinstance(route, Architecture):
        from attnres_train.serving.gguf.file import write_gguf  # only this needs the gguf package

        write_gguf(weights, tokenizer, route, served, dtype, out)
    else:
        assert isinstance(route, FolderRoute)
        write_model(weights, tokenizer, route.layout(served), dtype, out)
    # An engine would take a relative name with one slash for a model on the Hub, if it ran in another folder.
    return f"{engine} runs it through {route.name}. {route.invitation}:\n  {route.command(served, out.absolute())}"
