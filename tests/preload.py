"""What the server that forks the ranks does once, so that no rank has to."""

import gc
from contextlib import suppress

import pytest  # noqa: F401

import attnres_train.commands.main
import attnres_train.evaluation.during_training
import attnres_train.training.sweep
import attnres_train.verify.compare  # noqa: F401
from attnres_train.loading import load_config

with suppress(ImportError):  # most tests do without the hf extra
    from transformers import AutoTokenizer  # noqa: F401

load_config(["train.steps=1", "residual=full"])  # Hydra finds its plugins and builds its parser
gc.freeze()  # or each rank's first collection would copy all these pages
