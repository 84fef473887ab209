"""A model small enough for one process, which takes the same paths through the same layout."""

import math
from dataclasses import replace

from attnres_parallel.runtime.layout import Layout
from attnres_train.model.config import KINDS
from attnres_train.schema.config import Config
from attnres_train.training.pipeline import Pipeline


def shrink(config: Config, layout: Layout) -> Config:
    """Keeps depth, blocks, heads, cuts and the schedule. The widths all differ, so that a mix-up shows.

    It runs in float32, and therefore on torch's kernels. A single step is never replayed, so it needs no CUDA graphs.
    """
    model = config.on_torch().model
    train = config.train
    parallel = config.parallel
    pipeline = Pipeline(config, layout)
    options = {name: kind(model).shrunk_options(parallel) for name, kind in KINDS.items() if kind.Options}
    hidden = math.lcm(64, config.residual.heads)
    lanes = model.lanes(parallel.tp, parallel.cp)
    micro_batch = min(train.micro_batch, 2)
    microbatches = min(pipeline.microbatches, 2 * parallel.pp + 1)
    # Fresh logits reach a few times hidden * init_std**2. A usual limit lies far above, and would never act.
    qk_clip = config.optim.qk_clip and min(config.optim.qk_clip, hidden * model.init_std**2)
    return replace(
        config,
        model=replace(
            model,
            # Ahead of a norm, a scale's gradient comes from the epsilon alone. A small one leaves only rounding.
            norm_eps=1e-3,
            hidden=hidden,
            head_dim=math.lcm(16, lanes),
            mlp_hidden=40 * parallel.tp,
            vocab_size=88 * parallel.tp,
            **options,
        ),
        optim=replace(config.optim, mup_width=config.optim.mup_width and hidden // 2, qk_clip=qk_clip),
        parallel=replace(parallel, cuts=tuple(pipeline.plan.cuts)),
        train=replace(
            train,
            steps=1,
            dtype="float32",
            fast_paths=train.fast_paths and tuple(path for path in train.fast_paths if path != "cuda_graphs"),
            seq_len=math.lcm(20, parallel.tp * parallel.cp, 2 * parallel.cp if lanes > 1 else 1),
            micro_batch=micro_batch,
            global_batch=micro_batch * microbatches * layout.dp,
        ),
    )
