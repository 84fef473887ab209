"""A model small enough for one process, which takes the same paths through the same layout."""

import math
from dataclasses import replace

from attnres_parallel.layout import Layout
from attnres_train.config.schema import Config
from attnres_train.pipelines import Pipeline


def shrink(config: Config, layout: Layout) -> Config:
    """Keeps depth, blocks, heads, cuts and the schedule. The widths all differ, so that a mix-up shows.

    It runs in float32, and therefore on torch's kernels. A single step is never replayed, so it needs no CUDA graphs.
    """
    model, train, parallel = config.on_torch().model, config.train, config.parallel
    pipeline = Pipeline(config, layout)
    experts = min(model.moe.experts, math.lcm(8, 2 * parallel.ep))
    moe = replace(model.moe, experts=experts, top_k=min(model.moe.top_k, max(1, experts // 2)), expert_hidden=24)
    mla = replace(model.mla, kv_rank=28, shared_key_dim=8)
    hidden, lanes = math.lcm(64, config.residual.heads), model.lanes(parallel.tp, parallel.cp)
    micro_batch, microbatches = min(train.micro_batch, 2), min(pipeline.microbatches, 2 * parallel.pp + 1)
    return replace(
        config,
        model=replace(
            model,
            # Ahead of a norm, a scale's gradient comes from the epsilon alone. A small one leaves only rounding.
            norm_eps=1e-3,
            hidden=hidden,
            mla=mla,
            head_dim=math.lcm(16, lanes),
            mlp_hidden=40 * parallel.tp,
            vocab_size=88 * parallel.tp,
            moe=moe,
        ),
        parallel=replace(parallel, cuts=tuple(pipeline.plan.cuts)),
        train=replace(
            train,
            dtype="float32",
            fast_paths=train.fast_paths and tuple(path for path in train.fast_paths if path != "cuda_graphs"),
            seq_len=math.lcm(20, parallel.tp * parallel.cp, 2 * parallel.cp if lanes > 1 else 1),
            micro_batch=micro_batch,
            global_batch=micro_batch * microbatches * layout.dp,
        ),
    )
