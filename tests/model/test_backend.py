"""The choice of a back end, and all of Transformer Engine's that can be checked without it. See `test_te.py`."""

import ast
import inspect
import subprocess
import sys
import zipfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from packaging.specifiers import SpecifierSet

from attnres_parallel.runtime.errors import InputError
from attnres_train.model import backend
from attnres_train.model.backend.delayed import HISTORY, DelayedScales
from attnres_train.training import device as choice
from attnres_train.training.device import TE_RELEASES
from attnres_train.training.engine import Engine
from attnres_train.training.job import join_job
from ranks import run_ranks
from small import small_config

FP8 = "model.backend=te model.fp8=current model.head_dim=16 model.mlp_hidden=48 model.moe.expert_hidden=16"


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        ("model.fp8=block", "needs model.backend=te"),
        ("model.backend=te train.dtype=float32", "TF32"),
        (f"{FP8} model.moe.expert_hidden=24", "model.moe.expert_hidden=24 must be a multiple of 16, for model.fp8"),
        (f"{FP8} parallel.tp=2", "model.mlp_hidden=48 must be a multiple of 16 x parallel.tp=2"),
        (f"{FP8} parallel.cp=2", "train.seq_len=16 must be a multiple of 32"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(overrides, complaint):
    with pytest.raises(InputError, match=complaint):
        small_config(overrides).layout(2)


@pytest.mark.skipif(bool(find_spec("transformer_engine")), reason="Transformer Engine is installed")
def test_without_the_package_nothing_trains(train, tmp_path):
    assert "not installed" in train(1, "model.backend=te", code=2).stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("version", "complaint"), [("2.2.0", "not 2.2.0"), ("2.22.0", "not 2.22.0"), ("2.21.0", "needs an NVIDIA GPU")]
)
def test_another_release_or_a_cpu_is_refused(version, complaint, monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: version)
    with pytest.raises(InputError, match=complaint):
        choice.require_backend(small_config("model.backend=te"), torch.device("cpu"))


def test_more_experts_than_a_grouped_product_takes_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "H100")
    many, gpu = "model.moe.experts=1024 model.head_dim=16 train.dtype=bfloat16", torch.device("cuda")
    choice.require_backend(small_config(f"{many} parallel.ep=2"), gpu)
    with pytest.raises(InputError, match=r"1024 experts on a GPU.*Raise parallel\.ep"):
        choice.require_backend(small_config(many), gpu)


def scales_over_steps(config):
    """Rank 1 alone sees a large input, in the first step. Nobody sees a gradient."""
    with join_job([config]) as job:
        groups = job.begin(config)[1]
        state, found = DelayedScales([f"layers.1.mlp.experts.{4 * groups.rank}.gate"], groups), []
        for step in range(HISTORY + 2):
            state.begin_passes()
            found.append((state.scales[0, :2, 0].tolist(), state.is_known[0]))
            state.seen[0, :2, 0] = torch.tensor(
                [8.0 if (step, groups.rank) == (0, 1) else 2.0, 0.5 if step != 3 else torch.inf]
            )
            state.update()
        return found, [shard.name for shard in state.shards()]


def test_delayed_scales_follow_the_whole_jobs_recent_largest_values():
    (found, names), other = run_ranks(2, scales_over_steps, small_config("parallel.ep=2"))
    assert (found, names) == other
    assert names == ["fp8/layers.1.mlp.experts.gate"]
    assert found[0][1] == [False] * 3
    assert found[1:] == [([448 / 8, 896], [True, True, False])] * HISTORY + [([448 / 2, 896], [True, True, False])]


def add_delayed_scales():
    """Torch's kernels do not use them, but the checkpoints cannot tell."""
    construct = Engine.__init__

    def with_scales(engine, config, layout, groups):
        construct(engine, config, layout, groups)
        state = DelayedScales(["layers.0.attention.q"], groups)
        state.seen.fill_(3.0)
        engine.model.backend.update, engine.model.backend.shards = state.update, state.shards

    Engine.__init__ = with_scales


def test_checkpoints_gain_keep_and_drop_the_scales(train, tmp_path):
    from safetensors.torch import load_file

    train(1, "train.stop_at=1")
    train(2, "train.stop_at=3", before=add_delayed_scales)
    train(1, "train.stop_at=4", before=add_delayed_scales)
    saved = load_file(tmp_path / "run" / "checkpoints" / "step_00000004" / "rank_00000.safetensors")
    assert saved["fp8/layers.0.attention.q"][0, :5].tolist() == [3, 3, 3, 0, 0]
    assert "Resuming" in train(1).stdout


def signatures_in(wheel):
    """Of its functions, constructors and `forward` methods, as (name, method or None) -> signatures."""
    found = {}
    for name in wheel.namelist():
        if name.startswith("transformer_engine/pytorch/") and name.endswith(".py") and "/custom_recipes/" not in name:
            for node in ast.parse(wheel.read(name)).body:
                members = node.body if isinstance(node, ast.ClassDef) else [node]
                for member in (member for member in members if isinstance(member, ast.FunctionDef)):
                    found[node.name, None if member is node else member.name] = member.args
    return found


def bind(arguments, call, is_method):
    names = [argument.arg for argument in arguments.args[is_method:]]
    required = len(names) - len(arguments.defaults)
    Parameter = inspect.Parameter
    parameters = [
        Parameter(n, Parameter.POSITIONAL_OR_KEYWORD, default=Parameter.empty if i < required else 0)
        for i, n in enumerate(names)
    ]
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        parameters.append(Parameter(argument.arg, Parameter.KEYWORD_ONLY, default=default or Parameter.empty))
    inspect.Signature(parameters).bind(*call.args, **{keyword.arg: 0 for keyword in call.keywords})


@pytest.mark.slow
@pytest.mark.parametrize("release", list(SpecifierSet(TE_RELEASES).filter(f"2.{minor}" for minor in range(99))))
def test_our_calls_fit_its_source(release, tmp_path):
    """Its Python half is a small wheel, which is downloaded and read, but not installed."""
    wanted = f"transformer-engine=={release}.*"
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "-d", tmp_path, wanted]
    subprocess.run(download, check=True, capture_output=True, timeout=200)
    wheel = zipfile.ZipFile(next(tmp_path.glob("*.whl")))
    theirs, exported = signatures_in(wheel), wheel.read("transformer_engine/pytorch/__init__.py").decode()
    checked = set()
    for path in Path(backend.__file__).parent.glob("te*.py"):
        for call in (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)):
            called = call.func.func if isinstance(call.func, ast.Call) else call.func
            text = ast.unparse(called)
            name, is_forward = text.removeprefix("te."), isinstance(call.func, ast.Call)
            if text == "attention":
                name, is_forward = "DotProductAttention", True
            elif text.startswith("te."):
                assert name in exported.replace(",", " ").split()
            elif not text.startswith("general_"):
                continue
            method = "forward" if is_forward else None if name.islower() else "__init__"
            bind(theirs[name, method], call, is_method=method is not None)
            checked.add((name, method))
    assert len(checked) == 13
