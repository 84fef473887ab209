"""Continue prompts with a trained model."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run.dir, whose newest checkpoint is used, or a checkpoint")


def run(args: argparse.Namespace) -> None:
    raise NotImplementedError
