"""Hydra's flags and overrides, for the commands that take a configuration."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from attnres_train.schema.config import Config


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="key=value",
        help="a key (train.steps=1e4, 'data.paths=[a,b]') or a group (model=tiny, residual=prenorm, experiment=NAME)",
    )
    parser.add_argument(
        "--config-name", "-cn", metavar="NAME", help="your own YAML file, which needs only the keys that it changes"
    )
    parser.add_argument(
        "--config-dir",
        "-cd",
        "--config-path",
        "-cp",
        action="append",
        default=[],
        metavar="DIR",
        help="a folder with that file, or with your own model/, experiment/ and other groups",
    )


def config_from(args: argparse.Namespace) -> Config:
    from attnres_train.loading import load_config

    return load_config(args.overrides, args.config_dir, args.config_name)
