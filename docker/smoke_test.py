"""Fails the CUDA image's build unless its libraries load together. It needs no GPU."""

import sys
from importlib import import_module
from pathlib import Path

for module in ("torch", "transformer_engine.pytorch", "attnres_train.training.trainer", "lm_eval", "s3fs"):
    import_module(module)

version = sys.modules["torch"].backends.cudnn.version()  # raises if it is not the one that torch was built with
mapped = [line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "libcudnn" in line]
folders = {Path(path).parent for path in mapped}
if len(folders) != 1:
    sys.exit(f"cuDNN is loaded from {len(folders)} folders: {sorted(map(str, folders))}. Use a base image without it.")
print(f"cuDNN {version} from {folders.pop()}")
