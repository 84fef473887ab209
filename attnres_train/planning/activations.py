"""Bytes that the passes keep for each token, on a GPU with the fused kernels.

This follows what the modules in `model/` save for their backward passes. A test compares it with a real step.
"""

from dataclasses import dataclass

from attnres_parallel.pipeline.plan import Stage
from attnres_train.model.cost import loss_chunk
from attnres_train.model.outline import copies_of_a_token
from attnres_train.planning.setup import Setup


@dataclass(frozen=True)
class Footprint:
    saved: float = 0  # from the forward pass to the backward pass
    deferred: float = 0  # from a split backward pass to the weight pass
    scratch: float = 0  # at the worst moment of the backward pass


def stage_footprint(setup: Setup, stage: Stage) -> Footprint:
    """Without the blocks, which a rank's stages share."""
    model, residual = setup.config.model, setup.pipeline.scheme.carried
    row = model.hidden * setup.element_bytes
    parts = [_sublayer(setup, sublayer) for sublayer in stage.sublayers]
    # Each read keeps its output, and the stream or partial sum that it was given.
    saved = [part.saved + row * (1 + residual(i).live) for i, part in zip(stage.sublayers, parts, strict=True)]
    scratch = max((part.scratch for part in parts), default=0)
    if setup.config.train.recompute == "full":
        # One layer is rebuilt at a time. What a split pass will go on holding of it is counted as deferred.
        is_deferred = setup.pipeline.waiting_share(stage) == 1
        rebuilt = [own - part.deferred * is_deferred for own, part in zip(saved, parts, strict=True)]
        scratch += max((sum(rebuilt[i : i + 2]) for i in range(len(saved))), default=0)
        saved = [row * residual(i).live for i in stage.sublayers if i % 2 == 0 or i == stage.sublayers.start]
    deferred = sum(part.deferred for part in parts)

    if stage is setup.pipeline.plan.stages[-1]:
        head = _head(setup)
        saved.append(row * (1 + residual(model.sublayers).live) + head.saved)
        deferred += head.deferred
        # What the head saved is gone by the time that the sublayers need their scratch memory.
        scratch = max(scratch - head.saved, head.scratch)
    return Footprint(sum(saved), deferred, scratch)


def _head(setup: Setup) -> Footprint:
    model, tp = setup.config.model, setup.config.parallel.tp
    row, logits = model.hidden * setup.element_bytes, model.vocab_size * setup.element_bytes
    float32_copies = 0 if setup.is_compiled else (1.5 + (setup.element_bytes < 4)) * 4 * model.vocab_size
    share = loss_chunk(model) / (setup.tokens * tp)  # of the tokens, in one chunk
    if "chunked_loss" not in setup.fast_paths or share >= 1:
        return Footprint(logits, row + logits, float32_copies)
    # It takes its gradients in the forward pass, and keeps only that of its input.
    return Footprint(row, 0, share * (logits + float32_copies) + 2 * tp * row)


def _sublayer(setup: Setup, sublayer: int) -> Footprint:
    model, element = setup.config.model, setup.element_bytes
    gathered = setup.config.parallel.tp * model.hidden  # tensor parallelism's products see all ranks' tokens
    match model.kind(sublayer):
        case "gqa":
            saved, deferred, scratch = _gqa(setup, gathered)
        case "mla":
            saved, deferred, scratch = _mla(setup, gathered)
        case "kda":
            saved, deferred, scratch = _kda(setup, gathered)
        case "dense":
            saved, deferred, scratch = _feed_forward(setup, model.mlp_hidden, gathered)
        case "moe":
            saved, deferred, scratch = _mixture(setup)
    if model.kind(sublayer) != "moe":
        deferred += gathered - model.hidden  # the input is gathered again in the backward pass
    if model.kind(sublayer) in ("gqa", "mla", "kda"):  # every lane holds its heads' keys for the whole sequence
        heads = {"gqa": 2 * model.key_heads, "mla": 2 * model.heads, "kda": 6 * model.heads}[model.kind(sublayer)]
        saved += (model.lanes(setup.config.parallel.tp, setup.config.parallel.cp) - 1) * heads * model.head_dim
    return Footprint(saved * element, deferred * element, scratch * element)


def _gqa(setup: Setup, gathered: int) -> tuple[float, float, float]:
    model = setup.config.model
    queries, keys = model.heads * model.head_dim, model.key_heads * model.head_dim
    projected = queries + 2 * keys
    is_repeated = setup.element_bytes == 4 and queries != keys  # float32 attention needs keys and values for each head
    if model.qk_norm or setup.config.parallel.cp > 1:
        inputs = 3 * queries if is_repeated else projected + queries + keys  # the values keep the whole projection
    else:
        inputs = projected + 2 * queries * is_repeated  # rotated in one piece
    is_reordered = setup.config.train.micro_batch > 1 or setup.config.parallel.cp > 1
    saved = inputs + (1 + is_reordered) * queries + model.qk_norm * (queries + keys)
    return saved, model.hidden + projected + queries + gathered, 3 * queries + gathered


def _mla(setup: Setup, gathered: int) -> tuple[float, float, float]:
    model = setup.config.model
    values, keys = model.heads * model.head_dim, model.heads * (model.head_dim + model.mla.shared_key_dim)
    latent = 2 * model.mla.kv_rank + model.mla.shared_key_dim
    # Queries and keys; the projection that the values are a view of; the output, and its reordered copy.
    saved = 2 * keys + 2 * values + (1 + (setup.config.train.micro_batch > 1)) * values + latent
    return saved, model.hidden + keys + 3 * values + latent + gathered, 2 * keys + 3 * values + gathered


def _kda(setup: Setup, gathered: int) -> tuple[float, float, float]:
    """From reading fla-core's source; a CPU cannot check it."""
    model = setup.config.model
    channels = model.heads * model.head_dim
    # The convolutions' three inputs; q, k, v and the decay; the output, its gate and their product;
    # and two scores for each position of a chunk of 64. Its backward pass works in float32.
    saved = 10 * channels + 2 * 64 * model.heads
    return saved, model.hidden + 6 * channels + gathered, 24 * channels + gathered


def _feed_forward(setup: Setup, width: int, gathered: int) -> tuple[float, float, float]:
    inner = (3 if setup.is_compiled else 4) * width  # gate, up and their product; or also the gate's activation
    saved = 0 if setup.config.train.recompute == "selective" else inner
    return saved, setup.config.model.hidden + 3 * width + gathered, inner - saved + 2 * width + gathered


def _mixture(setup: Setup) -> tuple[float, float, float]:
    """With even routing. A rank whose experts are popular holds more."""
    hidden, moe = setup.config.model.hidden, setup.config.model.moe
    copies, width = moe.top_k * hidden, moe.top_k * moe.expert_hidden
    is_fused, sent = "fused_experts" in setup.fast_paths, hidden * copies_of_a_token(moe, setup.config.parallel.ep)
    sent *= setup.config.parallel.ep > 1
    inner = sent + 3 * width if is_fused else copies + (3 if setup.is_compiled else 5) * width
    saved = inner if setup.config.train.recompute != "selective" else sent
    deferred = 2 * (max(sent, hidden) if is_fused else copies) + 3 * width
    routing = (4 * moe.experts + 32 * moe.top_k) / setup.element_bytes  # float32 scores, int64 indices
    shared = _feed_forward(setup, moe.shared_experts * moe.expert_hidden, hidden)
    return saved + routing + shared[0], deferred + shared[1], inner - saved + copies + sent + 2 * width
