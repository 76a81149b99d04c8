#!/bin/bash
# Trains under torchrun, and puts the job back in the queue when its time runs out.
#
#     sbatch --nodes=2 --gpus-per-node=4 --time=4:00:00 requeue.sbatch train.py hparams.yaml
#
# The arguments go to torchrun. For a recipe that still uses SpeechBrain's own Brain:
#
#     sbatch requeue.sbatch -m lowmem_ckpt run train.py hparams.yaml
#
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
# This many seconds before the limit, Slurm warns this shell. Allow for one step and one save.
#SBATCH --signal=B:USR1@300

set -u
readonly PREEMPTED=75 ENDED_BY_SIGTERM=143
: "${PROCESSES_PER_NODE:=${SLURM_GPUS_ON_NODE:-1}}"
: "${SECONDS_TO_SAVE:=280}"
: "${RENDEZVOUS_PORT:=$((20000 + SLURM_JOB_ID % 10000))}"

fail() { echo "requeue.sbatch: $1" >&2; exit 2; }
[[ $SECONDS_TO_SAVE =~ ^[0-9]+$ ]] ||
    fail "SECONDS_TO_SAVE must be a whole number, and not '$SECONDS_TO_SAVE'."
torchrun=$(command -v torchrun) || fail "torchrun is not on the PATH. Activate its environment."
# The Python that torchrun's first line names. Behind a wrapper, it is the one on the PATH.
read -ra python < <(sed -n '1s/^#!\(.*python.*\)/\1/p' "$torchrun")

# As it comes, torchrun dies of SIGUSR1, kills its workers 30 s after a SIGTERM, and stops waiting
# if the signal is repeated. Only the newest have options for the first two.
readonly PATIENT_TORCHRUN='
import sys
sys.path[:] = filter(None, sys.path)  # A file of the recipe must not hide a module.
import signal
from torch.distributed.elastic.multiprocessing import PContext, SignalException
from torch.distributed.run import main, parse_args

SIGNALS = signal.SIGTERM, signal.SIGUSR1
sys.argv[0], seconds = "torchrun", int(sys.argv.pop(1))
seconds = getattr(parse_args(sys.argv[1:]), "shutdown_timeout", None) or seconds
start = PContext.start

def start_and_listen(workers):
    def stop(number, frame):
        for each in SIGNALS:
            signal.signal(each, signal.SIG_IGN)
        workers.close = lambda *_, **__: PContext.close(workers, signal.Signals(number), seconds)
        raise SignalException("The job was asked to stop.", signal.Signals(number))

    start(workers)
    for each in SIGNALS:
        signal.signal(each, stop)

PContext.start = start_and_listen
try:
    main()
except SignalException as stopped:
    sys.exit(128 + stopped.sigval)
'

# torchrun does not pass on its workers' exit status, so this file tells that they have saved.
export LOWMEM_CKPT_MARKER="${SLURM_SUBMIT_DIR:-$PWD}/preempted-$SLURM_JOB_ID"
rm -f -- "$LOWMEM_CKPT_MARKER"
# Some releases of srun do not inherit this from sbatch.
if [[ -n ${SLURM_CPUS_PER_TASK-} ]]; then
    export SRUN_CPUS_PER_TASK=${SRUN_CPUS_PER_TASK:-$SLURM_CPUS_PER_TASK}
fi

# Prints the process id of srun, and later its status.
run_step() {
    local first_node
    first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
    # A node that has finished must not end the others, whatever the cluster's defaults are.
    srun --export=ALL --kill-on-bad-exit=0 --wait=0 \
        "${python[@]:-python3}" -c "$PATIENT_TORCHRUN" "$SECONDS_TO_SAVE" \
        --nnodes="$SLURM_JOB_NUM_NODES" \
        --nproc-per-node="$PROCESSES_PER_NODE" \
        --rdzv-backend=c10d \
        --rdzv-endpoint="$first_node:$RENDEZVOUS_PORT" \
        --rdzv-id="$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}" \
        "$@" </dev/null >&3 &
    trap '' TERM USR1
    echo $!
    wait $!
    echo $?
}

step='' status='' is_warned='' is_cancelled=''
# srun passes SIGUSR1 on to each node. It answers SIGTERM by killing the step.
stop_step() { [[ -z $step ]] || kill -USR1 "$step" 2>/dev/null; }
trap 'is_warned=1; stop_step' USR1
trap 'is_cancelled=1; stop_step' TERM

# Slurm may send SIGTERM to this shell's process group, or to all its descendants. So srun gets a
# group of its own, and a parent that is left an orphan.
exec 3>&1
exec 4< <(set -m; run_step "$@" &)
# A signal may end `read` early.
until read -r step <&4; do (($? > 128)) || fail "srun could not be started."; done
[[ -z $is_warned$is_cancelled ]] || stop_step
until read -r status <&4; do (($? > 128)) || { status=$ENDED_BY_SIGTERM; break; }; done
step=''

if [[ -e $LOWMEM_CKPT_MARKER ]]; then
    rm -f -- "$LOWMEM_CKPT_MARKER"
    status=$PREEMPTED
elif ((status == 0)) || [[ -z $is_warned && $status != "$ENDED_BY_SIGTERM" ]]; then
    exit "$status" # It has finished or failed.
fi
# A signal outside `fit` leaves no marker, and the last checkpoint stands.
# After SIGTERM the job was cancelled, or else Slurm has preempted it and requeues it by itself.
[[ -z $is_cancelled ]] || exit "$status"
# One task of an array has the number of the whole array as its SLURM_JOB_ID.
job=${SLURM_ARRAY_TASK_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
# Without "Incomplete", this would bring back a job that has just been cancelled.
scontrol requeue Incomplete "${job:-$SLURM_JOB_ID}" || exit
exit "$status"
