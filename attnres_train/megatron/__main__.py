"""Runs a script of Megatron-LM, unedited, with cached Block AttnRes.

example:
  torchrun ... -m attnres_train.megatron pretrain_gpt.py --attnres-block-size 8 --num-layers 32 ...

All other arguments are the script's. In the manual: docs/api.md
"""

import argparse
import math
import runpy
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from attnres_train.megatron.keys import DEFAULT_ROPE_FACTOR


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m attnres_train.megatron",
        usage="%(prog)s SCRIPT --attnres-block-size N [the script's arguments]",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--attnres-block-size",
        type=int,
        required=True,
        metavar="N",
        help="sublayers in a block, of which a layer has two; aim at about 8 blocks",
    )
    parser.add_argument(
        "--attnres-query-lr-multiplier",
        type=float,
        metavar="X",
        help="a factor on --lr for the depth queries (default: at most 1, and a rate of at most 0.002)",
    )
    ours, words = parser.parse_known_args()
    if not words or not Path(words[0]).is_file():
        parser.error(f"{words[0] if words else 'SCRIPT'} is no file. Begin with the path of pretrain_gpt.py.")
    if ours.attnres_block_size < 1 or not 0 <= (ours.attnres_query_lr_multiplier or 0) < math.inf:
        parser.error("The block size must be at least 1, and the multiplier a number of at least 0.")
    sys.argv = words
    sys.path.insert(0, str(Path(words[0]).resolve().parent))  # as Python does, so that the checkout's code wins
    _install(ours)
    runpy.run_path(words[0], run_name="__main__")


def _install(ours: argparse.Namespace) -> None:
    """Releases differ in the function that builds the model, but all of them construct a `GPTModel`."""
    from megatron.core.models.gpt import GPTModel
    from megatron.training import get_args, training

    from attnres_train.megatron import add_attnres, get_forward_backward_func

    construct = GPTModel.__init__

    @wraps(construct)
    def construct_with_attnres(model: Any, *arguments: Any, **keywords: Any) -> None:
        _require_sharded_checkpoints(get_args())
        vars(get_args()).update(vars(ours))  # which Megatron-LM logs, and saves in each checkpoint
        get_args().attnres_rope_factor = keywords.get("rope_scaling_factor", DEFAULT_ROPE_FACTOR)
        construct(model, *arguments, **keywords)
        add_attnres(model, ours.attnres_block_size, eps=model.config.layernorm_epsilon)

    GPTModel.__init__ = construct_with_attnres
    training.get_forward_backward_func = get_forward_backward_func
    for name in {"get_megatron_optimizer", "get_megatron_muon_optimizer"} & vars(training).keys():
        setattr(training, name, _with_query_rate(getattr(training, name), ours.attnres_query_lr_multiplier))


def _with_query_rate(make_optimizer: Callable[..., Any], multiplier: float | None) -> Callable[..., Any]:
    from attnres_train.megatron import with_query_rate

    def make(config: Any, model: Any, config_overrides: Any = None, **keywords: Any) -> Any:
        overrides = with_query_rate(config, config_overrides, multiplier=multiplier)
        return make_optimizer(config, model, config_overrides=overrides, **keywords)

    return make


def _require_sharded_checkpoints(args: argparse.Namespace) -> None:
    """Megatron-LM loads its other formats even if their tensors are another model's."""
    if args.ckpt_format != "torch_dist" or args.auto_detect_ckpt_format:
        raise SystemExit(
            "AttnRes needs --ckpt-format torch_dist, without --auto-detect-ckpt-format. Convert an older checkpoint "
            "first, with Megatron-LM's own --ckpt-convert-format torch_dist."
        )


if __name__ == "__main__":
    main()
