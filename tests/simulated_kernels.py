"""What the scripts that run vLLM and SGLang without their kernels share. It imports nothing of this project."""

import os
import traceback
from pathlib import Path

import torch


def cached(layer, *new):
    """Returns the tensors of all tokens so far, which it keeps on the layer."""
    earlier = getattr(layer, "simulated_cache", None)
    layer.simulated_cache = [torch.cat(parts) for parts in zip(earlier, new, strict=True)] if earlier else new
    return layer.simulated_cache


def attend(query, key, value, scale, window=None):
    """Each is [tokens, heads, width], and the queries are the last tokens."""
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
    distance = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    is_hidden = (distance < 0) | (distance >= (window or len(key)))
    weights = (torch.einsum("qnd,knd->nqk", query, key) * scale).masked_fill(is_hidden, -torch.inf).softmax(-1)
    return torch.einsum("nqk,knd->qnd", weights, value)


@torch.no_grad()
def run_engine(load, jobs):
    """For each job, saves its modules' classes and the logits of a prompt and of greedy decoding, or the error."""
    for job in jobs:
        try:
            model, step = load(job["folder"], int(os.environ.get("WORLD_SIZE", 1)))
            seen = {"classes": sorted({type(module).__name__ for module in model.modules()})}
            if tokens := job["prompt"]:
                logits = [step(torch.tensor(tokens), torch.arange(len(tokens)))]
                while len(tokens) < job["length"]:
                    tokens.append(int(logits[-1][-1, :256].argmax()))
                    logits.append(step(torch.tensor(tokens[-1:]), torch.tensor([len(tokens) - 1])))
                seen |= {"tokens": tokens, "logits": torch.cat(logits)}
            else:
                seen["weights"] = {name: weight.data for name, weight in model.named_parameters()}
                seen["epsilons"] = {
                    name: getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
                    for name, module in model.named_modules()
                }
        except Exception:
            seen = {"error": traceback.format_exc()}
        if os.environ.get("RANK", "0") == "0":
            torch.save(seen, Path(job["out"]))
