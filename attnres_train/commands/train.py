"""Train a model. The same command again resumes from run.dir."""

import argparse

from attnres_parallel.errors import require
from attnres_train.commands.config_flags import add_config_arguments, config_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the whole configuration instead of training")
    parser.epilog = "Example: attnres train model=tiny 'data.paths=[data/corpus]' run.dir=runs/first"


def run(args: argparse.Namespace) -> None:
    from attnres_parallel.world import world_size
    from attnres_train.config.compose import to_yaml
    from attnres_train.data.token_file import require_files
    from attnres_train.monitor.run_folder import require_writable

    config = config_from(args)
    if args.cfg:
        print(to_yaml(config), end="")
        return

    # First the checks that need no torch, then those that need no other rank.
    layout, data = config.layout(world_size()), config.data
    require(
        data.paths,
        "data.paths=[] names no data. Run `attnres prepare INPUT --out PREFIX`, and set 'data.paths=[PREFIX]'.",
    )
    require(
        data.val_paths or data.val_fraction or not config.eval.every,
        f"eval.every={config.eval.every}, but data.val_fraction=0 holds nothing out. "
        "Raise it, give data.val_paths, or set eval.every=0.",
    )
    for key, prefixes in {"data.paths": data.paths, "data.val_paths": data.val_paths}.items():
        for prefix in prefixes:
            require_files(key, prefix)
    require_writable(config.run.dir)

    from attnres_train.data.corpus import Corpus
    from attnres_train.job import job
    from attnres_train.trainer import Trainer

    corpus = Corpus(config)
    with job(config, layout) as groups:
        Trainer(config, layout, groups, corpus).run()
