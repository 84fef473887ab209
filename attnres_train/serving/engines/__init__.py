"""One description for each engine. They follow the source of the releases that docs/serving.md names."""

from attnres_train.serving.engines import llama_cpp, mlx, sglang, transformers, vllm
from attnres_train.serving.route import Engine

ENGINES: dict[str, Engine] = {
    "transformers": transformers.ROUTES,
    "vllm": vllm.ROUTES,
    "sglang": sglang.ROUTES,
    "mlx": mlx.ROUTES,
    "llama.cpp": llama_cpp.ROUTES,
}
