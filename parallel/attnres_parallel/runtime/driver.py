"""NVIDIA's driver: what it must be told before CUDA starts, and whether it has GPUs that torch cannot use."""

import os
import shutil
import subprocess

_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"


def give_streams_their_own_queues() -> None:
    """Call this before anything imports megatron-core, which starts CUDA. The driver reads the variable only once.

    Scripts for Megatron-LM export 1, which puts all streams into one hardware queue, so that a GEMM waits behind a
    gather. The default of 8 is also fewer than the streams of a rank with a pipeline and experts.
    """
    if os.environ.get(_CONNECTIONS, "1") == "1":
        os.environ[_CONNECTIONS] = "32"  # the driver's largest


def why_gpus_are_unusable() -> str | None:
    """For a torch whose `is_available()` is false. None if the machine has no GPU, or the user has hidden them all."""
    import torch

    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    driver = _driver_version()
    if not (driver or torch.cuda.device_count()):  # this count is NVML's, which works with any driver
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install a build that has it"
    return (
        f"torch {torch.__version__} needs a driver for CUDA {torch.version.cuda}, and cannot start NVIDIA's driver "
        f"{driver or '(nvidia-smi does not give its version)'}. Update the driver, or install a torch for an older CUDA"
    )


def _driver_version() -> str | None:
    """None unless the driver has a GPU."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True, check=False)
    if "version mismatch" in done.stdout:
        return "(it was upgraded, and needs a reboot)"
    return done.stdout.partition("\n")[0] if done.returncode == 0 else None
