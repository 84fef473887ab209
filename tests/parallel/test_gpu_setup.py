"""What is asked of the driver, NCCL and DeepSpeed for a GPU, as far as a CPU can see it."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from attnres_parallel.runtime import control, groups, world
from attnres_parallel.runtime.errors import InputError
from attnres_train.kernels import attention, max_logit
from attnres_train.training.job import join_job
from ranks import run_ranks
from small import engine_for, small_config
from turns import slow


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Stands in for a machine on which CUDA does not start."""

    def pose(cuda, gpus, smi):
        if smi:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{smi}\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)

    return pose


@pytest.mark.parametrize(
    ("cuda", "gpus", "smi", "cause"),
    [
        ("13.0", 8, "echo 570.86; echo 570.86", r"CUDA 13\.0, and cannot start NVIDIA's driver 570\.86\. Update"),
        ("13.0", 8, None, "Update the driver"),
        ("13.0", 0, "echo Driver/library version mismatch; exit 18", "needs a reboot"),
        (None, 0, "echo 580.65", "built without CUDA"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_no_reason_to_train_on_the_cpu(machine, monkeypatch, cuda, gpus, smi, cause):
    machine(cuda, gpus, smi)
    for choice in ("auto", "cuda"):
        with pytest.raises(InputError, match=f"{cause}.* or set run.device=cpu"):
            world.choose_device(choice, share_gpus=False)
    assert world.choose_device("cpu", share_gpus=False).type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert world.choose_device("auto", share_gpus=False).type == "cpu"


@pytest.mark.parametrize("smi", [None, "echo No devices were found; exit 6"])
def test_a_machine_without_a_gpu_trains_on_the_cpu(machine, smi):
    machine("13.0", 0, smi)
    assert world.choose_device("auto", share_gpus=False).type == "cpu"


@pytest.mark.parametrize(("exported", "used"), [("1", "32"), ("16", "16")])
def test_one_hardware_queue_is_lifted_before_torch_is_imported(exported, used):
    script = (
        "import os, sys; from attnres_train.commands.main import main; main(['train', 'no.such=key']);"
        "print(os.environ['CUDA_DEVICE_MAX_CONNECTIONS'], 'torch' in sys.modules)"
    )
    environment = os.environ | {"CUDA_DEVICE_MAX_CONNECTIONS": exported}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == f"{used} False\n"


@pytest.mark.parametrize(("version", "default"), [("2.14.1", "nccl"), ("2.15.0a0+git", "nccl2"), ("2.16.0", "nccl2")])
def test_no_group_is_split_off_the_default_one(version, default, monkeypatch):
    monkeypatch.setattr(world.metadata, "version", lambda _: version)
    assert world.backends_for(torch.device("cuda")) == (default, "nccl")


def options_asked_of_nccl():
    """gloo carries the groups, since a CPU build has no NCCL."""
    asked, new_group = {}, dist.new_group

    def recording(members, backend, pg_options, **others):
        group = new_group(members, backend="gloo", **others)
        asked[group] = pg_options
        return group

    def options(**given):
        return SimpleNamespace(**given, config=SimpleNamespace(max_ctas=None))

    dist.new_group, dist.ProcessGroupNCCL = recording, SimpleNamespace(Options=options)
    groups.backends_for = lambda _: world.Backends("gloo", "nccl")
    config = small_config("parallel.pp=2")
    with join_job([config]) as job:
        _, made = job.begin(config)
    assert asked[made.control.group] is None
    found = [asked[group] for group in (made.world, made.pp, *made.hops.values())]
    assert all(each.is_high_priority_stream and each._timeout == control.NEVER for each in found)
    return [each.config.max_ctas for each in found]


def test_nccl_has_priority_and_a_hop_takes_few_sms():
    assert run_ranks(2, options_asked_of_nccl) == [[None, None, 4, 4]] * 2


def hops_through(pipeline_sizes):
    configs = [small_config(f"parallel.pp={size} train.global_batch=12") for size in pipeline_sizes]
    with join_job(configs) as job:
        for config in configs:
            _, made = job.begin(config)
            pipeline, place = dist.get_process_group_ranks(made.pp), made.pp.rank()
            neighbours = {(place + side) % len(pipeline) for side in (-1, 1)}
            assert made.hops.keys() == {hop for peer in neighbours for hop in [(place, peer), (peer, place)]}
            assert len(set(made.hops.values())) == len(made.hops)
            for (sender, receiver), group in sorted(made.hops.items()):
                assert dist.get_process_group_ranks(group) == sorted([pipeline[sender], pipeline[receiver]])
                message = torch.tensor([dist.get_rank(), sender])
                dist.broadcast(message, pipeline[sender], group)
                assert message.tolist() == [pipeline[sender], sender]


def test_each_hop_has_a_group_of_its_own_through_changes_of_layout():
    run_ranks(6, hops_through, [2, 6, 3])


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        names = [argument.name for argument in operator._schema.arguments]
        self.calls[operator._opname] = dict(zip(names, args, strict=False)) | (kwargs or {})
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("earlier_keys", [-1, 3])
def test_packed_documents_reach_flash_attention_in_both_passes(earlier_keys):
    q, k, v = (torch.empty(10, 2, 4, 16, dtype=torch.bfloat16, device="meta", requires_grad=True) for _ in range(3))
    bounds = torch.empty(4, dtype=torch.int32, device="meta")
    with Operators() as seen:
        attention.attend_packed(q, k, v, bounds, 9, earlier_keys).sum().backward()
    for name in ("_flash_attention_forward", "_flash_attention_backward"):
        assert (seen.calls[name]["window_size_left"], seen.calls[name]["window_size_right"]) == (earlier_keys, 0)
    assert q.grad.shape == q.shape

    with Operators() as seen:
        assert max_logit._largest_packed_lse(q[:, 0], k[:, 0], 7.0, bounds, 9).shape == (4,)
    assert seen.calls["_flash_attention_forward"]["scale"] == 7.0


def overlaps_of_deepspeed(keys):
    with engine_for(small_config(f"parallel.engine=deepspeed model.layers=1 {keys}")) as engine:
        return engine.runner._engine.optimizer.overlap_comm


@pytest.mark.parametrize(
    ("keys", "overlaps"),
    [("parallel.zero=1", True), *slow(("parallel.zero=2", True), ("parallel.overlap=false", False))],
)
def test_deepspeed_overlaps_its_reductions(keys, overlaps):
    assert run_ranks(1, overlaps_of_deepspeed, keys) == [overlaps]
