#!/usr/bin/env bash
# Trains across as many time limits as the run needs. From the repository's root, with Python's environment active:
#
#   sbatch --nodes=4 --gpus-per-node=8 launch/slurm.sbatch 'data.paths=[data/corpus]' run.dir=runs/first
#
# In a job array, each task trains one run of a sweep:
#
#   sbatch --array=0-2 --gpus-per-node=8 launch/slurm.sbatch --multirun run.seed=0,1,2 -cn mine.yaml
#
# The signal comes 10 minutes before the limit. That must cover one step and one save.
#SBATCH --job-name=attnres
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

: "${CONTAINER_IMAGE:=}"          # for Slurm's pyxis plugin: an image from docker/, or a squashfs file of one
: "${CONTAINER_MOUNTS:=$PWD:$PWD}" # must reach run.dir and the data
[[ -z $CONTAINER_IMAGE ]] || : "${LAUNCHER:=/opt/attnres/launch/torchrun.sh}"
: "${LAUNCHER:=launch/torchrun.sh}" # Slurm runs a copy of this file, which cannot find its neighbour
: "${MAX_REQUEUES:=100}"

export NNODES=$SLURM_JOB_NUM_NODES RETRY_EXIT_CODE=75
export MASTER_ADDR=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}

say() { echo "slurm.sbatch: $*" >&2; }

job=${SLURM_JOB_ID:-}
if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
    job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID # one task's own id is also the whole array's
    set -- "$@" --member "$SLURM_ARRAY_TASK_ID"
fi

container=()
if [[ -n $CONTAINER_IMAGE ]]; then
    container=(--container-image="$CONTAINER_IMAGE" --container-mounts="$CONTAINER_MOUNTS" --container-workdir="$PWD")
elif [[ ! -x $LAUNCHER ]]; then
    say "error: LAUNCHER=$LAUNCHER is not found. Submit from the repository's root, or set it."
    exit 2
fi

trap : TERM # if this shell ended, Slurm would kill the workers as they save
srun --ntasks="$NNODES" --cpus-per-task="$SLURM_CPUS_ON_NODE" --kill-on-bad-exit=0 "${container[@]}" "$LAUNCHER" "$@"
code=$?
((code == RETRY_EXIT_CODE)) || exit "$code"

# scancel sends SIGTERM too. A job that Slurm is already ending is Slurm's to requeue, as it does after preemption.
if [[ $(squeue --noheader --jobs="$job" --format=%T) != RUNNING ]]; then
    exit 0
elif ((${SLURM_RESTART_COUNT:-0} >= MAX_REQUEUES)); then
    say "The run is not finished, but MAX_REQUEUES=$MAX_REQUEUES is used up. Submit it again."
    exit 1
fi
say "Requeueing job $job."
scontrol requeue "$job"
