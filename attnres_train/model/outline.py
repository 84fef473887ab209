"""What a stage's passes do, in order, from the configuration alone.

Programs take the sizes of the collectives from here, and `attnres plan` plays all of it. A test compares it with the
collectives of real ranks.
"""

from collections.abc import Sequence
from functools import lru_cache

from attnres_train.model.architecture import loss_chunk
from attnres_train.model.config import ModelConfig
from attnres_train.model.mtp.spec import PREFIX, predictor_parameters
from attnres_train.model.passes import Computation, Op, OpTracer, Passes, Wgrad, chain
from attnres_train.model.shapes import COLUMN, ParameterSpec, Workload
from attnres_train.model.spec import SublayerSpec
from attnres_train.residual.scheme import Scheme


def stage_outline(model: ModelConfig, load: Workload, parts: range, scheme: Scheme) -> Passes:
    """Part 0 is the embedding, and the sublayers and the head follow."""
    by_part = _parts(model, load)
    sublayers = range(max(parts.start - 1, 0), min(parts.stop - 1, model.sublayers))
    segments = scheme.segments(sublayers, by_layer=True) if load.recompute == "full" else []
    by_last_part = {segment.stop: segment for segment in segments}
    backward: list[Op] = []
    for part in reversed(parts):
        if segment := by_last_part.get(part):
            backward += _repeated([step for sublayer in segment for step in by_part[sublayer + 1].forward])
        backward += by_part[part].backward
    return Passes(tuple(step for part in parts for step in by_part[part].forward), tuple(backward))


def sublayer_outline(spec: SublayerSpec, load: Workload) -> Passes:
    """The least that a sublayer of this kind does, wherever it lies in its layer and its stage."""
    forward, backward = chain(*spec.outline(OpTracer(load, 1, spec.parameters())))
    return Passes(forward, (*_repeated(forward), *backward) if load.recompute == "full" else backward)


def head_outline(model: ModelConfig, load: Workload) -> Passes:
    """The last part: the head, with any multi-token prediction."""
    last = model.sublayers + 1
    table = _table(model)
    head = _head(model, OpTracer(load._replace(tokens=load.tokens * (1 + model.mtp_layers)), last, table))
    if not model.mtp_layers:
        return head
    lookup = _embedding(model, OpTracer(load._replace(tokens=load.tokens * model.mtp_layers), last, table, PREFIX))
    return chain(lookup, *(_predictor(model, load, f"{PREFIX}{depth}.") for depth in range(model.mtp_layers)), head)


def _repeated(forward: Sequence[Op]) -> Sequence[Op]:
    """Recomputation stops once it has the last tensor that the backward pass needs: the last GEMM's input."""
    last = next(step for step in reversed(forward) if isinstance(step, Computation)).weight
    parts = [place for place, step in enumerate(forward) if isinstance(step, Computation) and step.weight == last]
    return forward[: parts[0]]


@lru_cache(maxsize=8)
def _parts(model: ModelConfig, load: Workload) -> list[Passes]:
    specs = map(model.spec, range(model.sublayers))
    sublayers = [chain(*spec.outline(OpTracer(load, part, spec.parameters()))) for part, spec in enumerate(specs, 1)]
    return [_embedding(model, OpTracer(load, 0, _table(model))), *sublayers, head_outline(model, load)]


def _table(model: ModelConfig) -> dict[str, ParameterSpec]:
    return {"table": ParameterSpec({"table": (model.vocab_size, model.hidden)}, COLUMN)}


def _predictor(model: ModelConfig, load: Workload, prefix: str) -> Passes:
    last = model.sublayers + 1
    steps = [OpTracer(load, last, predictor_parameters(model), prefix).linear("projection")]
    for spec in model.last_layer:
        steps += spec.outline(OpTracer(load, last, spec.parameters(), f"{prefix}{spec.name}."))
    forward, backward = chain(*steps)
    return Passes(forward, forward * (load.recompute == "full") + backward)


def _embedding(model: ModelConfig, part: OpTracer) -> Passes:
    lookup = Computation(0, part.gemm("table", "tables").weight)
    return chain(Passes((lookup,), (Wgrad(lookup, can_wait=False),)), Passes(*reversed(part.all_gather(model.hidden))))


def _head(model: ModelConfig, part: OpTracer) -> Passes:
    if "chunked_loss" not in part.load.fast_paths or part.load.tokens * part.load.tp <= loss_chunk(model):
        return part.linear("table", "tables")
    work = part.gemm("table", "tables")
    gather, scatter = part.all_gather(model.hidden)
    return Passes((*gather, work, work, Wgrad(work, can_wait=False), *scatter))
