"""Our trainer and the peers behind one interface, with the same batch, initial scale, clipping and optimizer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from attnres_train.schema.config import Config
from attnres_train.schema.cost import part_costs
from attnres_train.training.engine import StepResult
from benchmarks.speed.clock import measure
from benchmarks.speed.peers import PEERS, PeerModel, Setting, has_transformer_engine, settings_of
from benchmarks.speed.whole_step import LEARNING_RATE, random_batch, started_engine, with_throughput


@dataclass(frozen=True)
class Trainer:
    """The two halves of a step, and what shows that two trainers do the same work."""

    compute_gradients: Callable[[], float]  # gives the loss; it includes the gradient's norm
    update: Callable[[], None]
    parameters: int
    busiest_expert: Callable[[], float]  # its load against an even share; call it after a step


@contextmanager
def our_trainer(config: Config) -> Iterator[Trainer]:
    batch = random_batch(config)
    results: list[StepResult] = []
    with started_engine(config) as engine:

        def compute_gradients() -> float:
            results.append(engine.compute_gradients(batch))
            return results[-1].loss

        yield Trainer(
            compute_gradients,
            lambda: engine.update(LEARNING_RATE, results[-1].grad_norm, len(results) - 1),
            sum(cost.parameters for cost in part_costs(config)),
            lambda: results[-1].metrics.get("expert_load_max", 1.0),
        )


@contextmanager
def peer_trainer(name: str, device: torch.device, config: Config, setting: Setting) -> Iterator[Trainer]:
    tokens, labels = (rows.contiguous().to(device).split(config.train.micro_batch) for rows in random_batch(config)[:2])
    microbatches = list(zip(tokens, labels, strict=True))
    with PEERS[name](device, config, setting) as peer:
        parameters = _initialise(peer.module, device, config)
        optim = config.optim
        optimizer = torch.optim.AdamW(
            parameters, LEARNING_RATE, (optim.beta1, optim.beta2), optim.eps, optim.weight_decay, fused=True
        )

        def compute_gradients() -> float:
            optimizer.zero_grad()
            total = torch.zeros((), device=device)
            for microbatch in microbatches:
                loss = peer.loss(*microbatch) / len(microbatches)
                loss.backward()
                total += loss.detach()
            norm[:] = [nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None])]
            return total.item()

        def update() -> None:
            nn.utils.clip_grads_with_norm_(parameters, optim.clip_norm, norm[0])
            optimizer.step()

        norm: list[Tensor] = []
        count = sum(parameter.numel() for parameter in parameters)
        yield Trainer(compute_gradients, update, count, lambda: _busiest_expert(peer, microbatches))


def time_peer(device: torch.device, name: str, config: Config) -> dict[str, Any]:
    """A row's figures for one peer, at the first of its settings."""
    setting = settings_of(name, device, config.train.dtype_on(device.type))[0]
    with peer_trainer(name, device, config, setting) as trainer:

        def step() -> None:
            trainer.compute_gradients()
            trainer.update()

        timing = with_throughput(measure(step, device, repeats=3), config)
    result = {"setting": str(setting), "parameters": trainer.parameters} | timing
    return result | ({"transformer_engine": has_transformer_engine(device)} if name == "megatron-core" else {})


def _initialise(model: nn.Module, device: torch.device, config: Config) -> list[nn.Parameter]:
    """As ours starts. The scale of the weights decides how even the routing is."""
    dtype = getattr(torch, config.train.dtype_on(device.type))
    model.to(device).train()
    torch.manual_seed(0)
    for parameter in model.parameters():  # buffers, such as rotations and counts, keep their dtype
        if parameter.ndim > 1:
            nn.init.normal_(parameter, std=config.model.init_std)
        parameter.data = parameter.data.to(dtype)
    return list(model.parameters())


def _busiest_expert(peer: PeerModel, microbatches: list[tuple[Tensor, Tensor]]) -> float:
    counts: dict[nn.Module, Tensor] = {}

    def count(module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        counts[module] = counts.get(module, 0) + peer.expert_counts(arguments[1]).float()

    experts = [module for name, module in peer.module.named_modules() if name.endswith(".experts")]
    hooks = [module.register_forward_pre_hook(count) for module in experts]
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for microbatch in microbatches:
            peer.loss(*microbatch)
    for hook in hooks:
        hook.remove()
    return max(float(layer.max() / layer.mean()) for layer in counts.values())
