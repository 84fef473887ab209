#!/usr/bin/env bash
# Runs `attnres train "$@"` on this node's GPUs. For several nodes, run the same line on each:
#
#   NNODES=4 MASTER_ADDR=node0 launch/torchrun.sh parallel.pp=4 'data.paths=[data/corpus]' run.dir=runs/first
#
# With `tune` or `study` as the first argument, it runs that command on the same ranks.
#
# Exits 0 when the run has finished or stopped, 2 on bad input and 1 otherwise. See docs/launching.md.
set -uo pipefail
shopt -s extglob

: "${PYTHON:=python3}"
: "${NNODES:=1}"
: "${NPROC_PER_NODE:=}"  # default: one rank a GPU, or one without any
: "${MASTER_ADDR:=}"     # the node at which the others meet
: "${MASTER_PORT:=29400}"
: "${NODE_ADDR:=}"       # how the others reach this node; default: its host name
: "${MAX_RESTARTS:=3}"
: "${JOIN_SECONDS:=900}" # how long to wait for a missing node
: "${SAVE_SECONDS:=600}" # how long a signalled job may take to stop
: "${KERNEL_CACHE:=}"    # for compiled kernels; default: a folder for each host under ~/.cache/attnres
: "${LOG_DIR:=}"         # for each rank's output; default: logs in run.dir
: "${RETRY_EXIT_CODE:=}" # for a scheduler: the exit code when the same command again would get further

say() { echo "torchrun.sh: $*" >&2; }
refuse() { say "error: $*"; exit 2; }

# Terminals and Slurm signal every process of a job, and only the workers should act on that.
exec_deaf() { trap '' TERM INT USR1 HUP; exec "$@"; }

require_count() {
    [[ ${!1} =~ ^(0|[1-9][0-9]*)$ && ${!1} -ge $2 ]] || refuse "$1=${!1} must be a whole number, at least $2."
}

check_settings() {
    command -v "$PYTHON" >/dev/null || refuse "PYTHON=$PYTHON is not found. Set it to the one that has attnres."
    command -v pgrep >/dev/null || refuse "pgrep is not found. Install procps."
    local name
    for name in NNODES MASTER_PORT JOIN_SECONDS SAVE_SECONDS; do require_count "$name" 1; done
    require_count MAX_RESTARTS 0
    [[ -z $RETRY_EXIT_CODE ]] || require_count RETRY_EXIT_CODE 3
    [[ $NNODES == 1 || -n $MASTER_ADDR ]] || refuse "NNODES=$NNODES needs MASTER_ADDR, the address of one node."
    : "${NPROC_PER_NODE:=$(exec_deaf "$PYTHON" -c 'import torch; print(torch.cuda.device_count() or 1)')}"
    require_count NPROC_PER_NODE 1
}

use_kernel_cache() {
    (umask 077 && mkdir -p -- "$KERNEL_CACHE")
    [[ -O $KERNEL_CACHE ]] || refuse "KERNEL_CACHE=$KERNEL_CACHE must be a folder of your own, on a local disk."
    export TRITON_CACHE_DIR=$KERNEL_CACHE/triton TORCHINDUCTOR_CACHE_DIR=$KERNEL_CACHE/inductor
}

start_torchrun() {
    local meeting=(--standalone --local-addr=127.0.0.1)
    if ((NNODES > 1)); then
        local settings=join_timeout=$JOIN_SECONDS,read_timeout=$JOIN_SECONDS
        [[ $NODE_ADDR != "$MASTER_ADDR" ]] || settings+=,is_host=1
        meeting=(--nnodes="$NNODES" --rdzv-backend=c10d --rdzv-endpoint="$MASTER_ADDR:$MASTER_PORT"
            --rdzv-conf="$settings" ${NODE_ADDR:+"--local-addr=$NODE_ADDR"})
    fi
    # A node that was replaced can only join a store that is new at each restart.
    export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
    # shellcheck disable=SC2016 # torchrun fills it in
    export TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE='[${rank}] '
    # torchrun kills its workers 30 s after a signal that it handles, and torch 2.11 has no option against that.
    # So it handles only Ctrl-\, and `supervise` takes the others straight to the workers.
    exec_deaf "$PYTHON" -m torch.distributed.run "${meeting[@]}" --nproc-per-node="$NPROC_PER_NODE" \
        --max-restarts="$MAX_RESTARTS" --signals-to-handle=SIGQUIT \
        ${LOG_DIR:+"--log-dir=$LOG_DIR/$HOSTNAME" --tee=3} -m attnres_train "$@" &
    torchrun=$!
}

# Sets `workers`, and fails if there are none.
list_workers() {
    local pids
    pids=$(exec_deaf pgrep -d ' ' -P "$torchrun")
    (($? == 1)) && workers=() && return 1
    read -ra workers <<<"$pids"
}

# Once to each worker, since a second Ctrl-C aborts the save, and not before it has set its handler.
pass_signal_on() {
    local pid facts bit=$((1 << ($(kill -l "$signal") - 1)))
    for pid in "${workers[@]}"; do
        read -rd '' facts <"/proc/$pid/status"
        if [[ -z ${told[pid]:-} && ${facts:-} =~ SigCgt:.([0-9a-f]+) ]] && ((0x${BASH_REMATCH[1]} & bit)); then
            kill -"$signal" "$pid"
            told[pid]=yes
        fi
    done
} 2>/dev/null

kill_job() {
    kill -STOP "$torchrun" # or it would replace the workers
    list_workers
    kill -KILL -- "${workers[@]/#/-}" "$torchrun" # each worker leads a process group
    wait "$torchrun"                              # here, where the shell's notice is hidden
} 2>/dev/null

status_stamp() { (exec_deaf stat --format='%i %y' -- "$run_dir/status.json" 2>/dev/null); }

# The marker also tells of those in checkpoint.dir.
newest_checkpoint() {
    printf '%s\n' "$run_dir"/checkpoints/step_*[0-9] | tail -n 1
    cat -- "$run_dir/last_checkpoint" 2>/dev/null
}

# Sets `outcome` from status.json. A refused start leaves an earlier job's file, which does not count.
read_outcome() {
    local stamp
    stamp=$(status_stamp)
    status=
    [[ -z $stamp || $stamp == "$stamp_at_start" ]] || read -r status <"$run_dir/status.json"
    case $status in
    '') outcome=unstarted ;;
    *'"stopped"'*'"reason": "'@(SIGTERM|SIGUSR1|'time limit')'"'*) outcome=preempted ;;
    *'"state": "'@(stopped|finished)'"'*) outcome=complete ;;
    *'"state": "running"'* | *'"reason": "rank '*) outcome=crashed ;;
    *) outcome=hopeless ;;
    esac
}

supervise() {
    local deadline='' attempt=()
    while kill -0 "$torchrun" 2>/dev/null; do
        list_workers
        read_outcome
        if [[ $outcome != hopeless ]]; then
            attempt=("${workers[@]}")
        elif ! kill -0 "${attempt[@]}" 2>/dev/null; then # those that failed have had their say
            kill_job
        fi
        if [[ -n $signal ]]; then
            if ((SECONDS > ${deadline:=$((SECONDS + SAVE_SECONDS))})); then
                say "The job has not stopped within SAVE_SECONDS=$SAVE_SECONDS, and is killed."
                kill_job
            elif list_workers; then
                pass_signal_on
            elif [[ $outcome == @(unstarted|crashed) ]]; then # still waiting for other nodes: nothing to save
                kill_job
            fi
        fi
        (exec_deaf sleep 0.5)
    done
    wait "$torchrun" 2>/dev/null
}

signal='' told=()
trap 'signal=TERM told=()' TERM HUP
trap 'signal=INT told=()' INT
trap 'signal=USR1 told=()' USR1

check_settings
[[ -z $KERNEL_CACHE ]] || use_kernel_cache
if [[ ${1:-} == @(tune|study) ]]; then # these have no status.json, and go on when they are started again
    MAX_RESTARTS=0 run_dir=/dev/null
    start_torchrun "$@"
    supervise && exit 0
    [[ $signal == @(TERM|USR1) ]] && exit "${RETRY_EXIT_CODE:-1}"
    exit 1
fi
# torchrun would turn bad input into exit code 1, and try it again.
run_dir=$(WORLD_SIZE=$((NNODES * NPROC_PER_NODE)) exec_deaf "$PYTHON" -m attnres_train train --check "$@") || exit
: "${LOG_DIR:=${run_dir%%$'\n'*}/logs}" # a sweep has several, one a line
stamp_at_start=$(status_stamp) checkpoint_at_start=$(newest_checkpoint)
start_torchrun train "$@"
supervise
torchrun_code=$?

read_outcome
[[ -z $status ]] || say "$status"
case $outcome in
complete) exit 0 ;;
preempted) exit "${RETRY_EXIT_CODE:-0}" ;;
hopeless) exit 1 ;;
crashed)
    # Without a new checkpoint, the next job would meet the same crash.
    [[ $signal == @(TERM|USR1) || $(newest_checkpoint) != "$checkpoint_at_start" ]] && exit "${RETRY_EXIT_CODE:-1}"
    exit 1
    ;;
unstarted)
    [[ $signal == @(TERM|USR1) ]] && exit "${RETRY_EXIT_CODE:-0}"
    [[ $signal == INT || $torchrun_code == 0 ]] && exit 0 # a sweep has no single status, and a finished member no new one
    exit 1
    ;;
esac
