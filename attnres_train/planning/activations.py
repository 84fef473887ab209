"""Bytes that the passes keep for each token, on a GPU with the fused kernels.

Each kind of sublayer says what it saves for its backward pass. A test compares it with a real step.
"""

from attnres_parallel.pipeline.plan import Stage
from attnres_train.model.architecture import loss_chunk
from attnres_train.model.shapes import Footprint
from attnres_train.planning.setup import Setup


def stage_footprint(setup: Setup, stage: Stage) -> Footprint:
    """It leaves out the blocks, which a rank's stages share."""
    model, residual = setup.config.model, setup.pipeline.scheme.carried
    row = model.hidden * setup.element_bytes
    parts = [_sublayer(setup, sublayer) for sublayer in stage.sublayers]
    # Each read keeps its output, and the stream or partial sum that it was given.
    saved = [part.saved + row * (1 + residual(i).live) for i, part in zip(stage.sublayers, parts, strict=True)]
    scratch = max((part.scratch for part in parts), default=0)
    if setup.config.train.recompute == "full":
        # One layer is rebuilt at a time. What a split pass will go on holding of it is counted as deferred.
        is_deferred = setup.pipeline.waiting_share(stage) == 1
        rebuilt = [kept - part.deferred * is_deferred for kept, part in zip(saved, parts, strict=True)]
        scratch += max((sum(rebuilt[i : i + 2]) for i in range(len(saved))), default=0)
        saved = [row * residual(i).live for i in stage.sublayers if i % 2 == 0 or i == stage.sublayers.start]
    deferred = sum(part.deferred for part in parts)

    if stage is setup.pipeline.plan.stages[-1]:
        head = _head(setup)
        saved.append(row * (1 + residual(model.sublayers).live) + head.saved)
        deferred += head.deferred
        # What the head saved is gone by the time that the sublayers need their scratch memory.
        scratch = max(scratch - head.saved, head.scratch)
        if model.mtp_layers:
            layer = [_sublayer(setup, model.sublayers - back) for back in (1, 2)]
            layer_bytes = sum(part.saved for part in layer) + 8 * row  # the inputs and outputs of its norms
            is_rebuilt = setup.config.train.recompute == "full"
            saved.append(model.mtp_layers * (2 * row if is_rebuilt else layer_bytes))
            deferred += model.mtp_layers * (3 * row + sum(part.deferred for part in layer))
            scratch = max(scratch, layer_bytes * is_rebuilt + max(part.scratch for part in layer) - head.saved)
    return Footprint(sum(saved), deferred, scratch)


def _head(setup: Setup) -> Footprint:
    model, tp = setup.config.model, setup.config.parallel.tp
    depths = 1 + model.mtp_layers
    row = depths * model.hidden * setup.element_bytes
    words = depths * model.vocab_size
    logits = words * setup.element_bytes
    float32_copies = 0 if setup.pipeline.load.is_compiled else (1.5 + (setup.element_bytes < 4)) * 4 * words
    share = loss_chunk(model) / (depths * setup.tokens * tp)  # of the tokens, in one chunk
    if "chunked_loss" not in setup.fast_paths or share >= 1:
        return Footprint(logits, row + logits, float32_copies)
    # It takes its gradients in the forward pass, and keeps only that of its input.
    return Footprint(row, 0, share * (logits + float32_copies) + 2 * tp * row)


def _sublayer(setup: Setup, sublayer: int) -> Footprint:
    return setup.footprints[setup.config.model.kind(sublayer)]
