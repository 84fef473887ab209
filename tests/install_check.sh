#!/usr/bin/env bash
# Installs the wheel as a user would, beside one release of torch, and trains with it: install_check.sh VERSION FOLDER
set -euo pipefail
version=$1
source=$(cd "$(dirname "$0")/.." && pwd)
mkdir -p "$2"
cd "$2"
unset PYTHONPATH # only what the wheel holds may be found
export OMP_NUM_THREADS=1

rm -rf wheel work
"${PYTHON:-python3}" -m venv --clear venv
venv/bin/pip wheel --quiet --no-deps --wheel-dir wheel "$source"
[[ $version == 2.11.* ]] && megatron='==0.16.1' || megatron='>=0.21'
venv/bin/pip install --quiet --no-compile wheel/*.whl "torch==$version" "megatron-core$megatron" psutil pytest pytest-timeout

on_two_ranks() {
    venv/bin/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
        -m attnres_train "$@" experiment=quickstart run.device=cpu
}
train() {
    on_two_ranks train 'data.paths=[work/text]' run.dir=work/run wandb.mode=disabled train.steps=30 "$@"
}
venv/bin/attnres prepare "$(venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')/*.py" --out work/text
on_two_ranks verify
train train.stop_at=20
train train.compile=true
venv/bin/attnres generate work/run --prompt 'def main(' --max-tokens 8 --device cpu
venv/bin/pytest --quiet -p no:cacheprovider "$source/tests/dropin/test_megatron.py"

venv/bin/python - <<'PYTHON'
import json, sys, torch

with open("work/run/metrics.jsonl") as rows:
    last = json.loads(rows.readlines()[-1])
print(f"torch {torch.__version__}: validation loss {last['val_loss']:.3f} at step {last['step']}, which must be below 3.5")
sys.exit(not (last["step"] == 30 and last["val_loss"] < 3.5))
PYTHON
