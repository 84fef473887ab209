"""Sends requests through an installed vLLM, with its scheduler, paged cache and kernels.

`python vllm_requests.py JOB.json` runs with that vLLM's Python, and imports nothing of this project.
`adapt_to_interpreter` has all that is not vLLM's own.
"""

import json
import os
import sys
from pathlib import Path

import torch
from vllm import LLM, SamplingParams
from vllm.platforms import current_platform


class Index(int):
    def to(self, dtype):
        return self


def adapt_to_interpreter():
    """Lets Triton's interpreter run vLLM's kernels for KDA."""
    import vllm.v1.worker.cpu_worker  # isort: skip  # it replaces CUDA's streams, which the next import asks for
    import vllm.models.kimi_k3.nvidia.ops.third_party.kda  # noqa: F401
    from triton import language
    from triton.runtime.autotuner import Autotuner

    # It cannot time a kernel's variants, so the first is taken.
    Autotuner.prune_configs = lambda self, arguments: self.configs[:1]
    Autotuner._bench = lambda self, *arguments, **options: [0]
    for module in [vars(module) for name, module in sys.modules.items() if "vllm." in name and ".third_party." in name]:
        module["range"] = lambda *limits: map(Index, range(*limits))  # compiled, a loop's index is a tensor
        # It replaces Triton's functions during a launch, and would miss the names that vLLM has given them.
        for name in ("exp", "exp2", "log", "log2", "gather"):
            if module.get(name) is getattr(language, name):
                module[name] = lambda *values, name=name, **options: getattr(language, name)(*values, **options)


def as_rows(positions):
    return torch.tensor([[found[token].logprob for token in range(len(found))] for found in positions])


def answers(llm, requests, with_prompts):
    """Asking for a prompt's log-probabilities keeps vLLM from reading its cache of prefixes."""
    options = {"temperature": 0, "logprobs": -1, "prompt_logprobs": -1 if with_prompts else None, "detokenize": False}
    made = llm.generate(
        [{"prompt_token_ids": prompt} for prompt, _ in requests],
        [SamplingParams(max_tokens=count, allowed_token_ids=list(range(256)), **options) for _, count in requests],
        use_tqdm=False,
    )
    return [
        {
            "tokens": list(one.outputs[0].token_ids),
            "logprobs": as_rows([*(one.prompt_logprobs or [None])[1:], *one.outputs[0].logprobs]),
            "cached": one.num_cached_tokens,
        }
        for one in made
    ]


def run(job):
    llm = LLM(job["folder"], trust_remote_code=True, max_logprobs=-1, **job["options"])
    try:
        return {"first": answers(llm, job["requests"], True), "again": answers(llm, job["requests"], False)}
    finally:
        llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    if current_platform.is_cpu() and os.environ.get("TRITON_INTERPRET"):
        adapt_to_interpreter()
    job = json.loads(Path(sys.argv[1]).read_text())
    torch.save(run(job), job["out"])
