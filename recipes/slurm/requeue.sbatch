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
readonly PREEMPTED=75
: "${PROCESSES_PER_NODE:=${SLURM_GPUS_ON_NODE:-1}}"
: "${SECONDS_TO_SAVE:=280}"
: "${RENDEZVOUS_PORT:=$((20000 + SLURM_JOB_ID % 10000))}"

# torchrun does not pass on its workers' exit status, so this file tells that they have saved.
export LOWMEM_CKPT_MARKER="${SLURM_SUBMIT_DIR:-$PWD}/preempted-$SLURM_JOB_ID"
rm -f -- "$LOWMEM_CKPT_MARKER"

step='' is_warned='' is_cancelled=''
# srun passes SIGUSR1 on to torchrun on each node. SIGTERM would make it kill them.
stop_step() { [[ -z $step ]] || kill -USR1 "$step" 2>/dev/null; }
trap 'is_warned=1; stop_step' USR1
trap 'is_cancelled=1; stop_step' TERM

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# By default, torchrun dies of SIGUSR1 without passing it on, and gives its workers only 30 s.
srun --kill-on-bad-exit=0 torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" \
    --nproc-per-node="$PROCESSES_PER_NODE" \
    --rdzv-backend=c10d \
    --rdzv-endpoint="$first_node:$RENDEZVOUS_PORT" \
    --rdzv-id="$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}" \
    --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    --shutdown-timeout="$SECONDS_TO_SAVE" \
    "$@" &
step=$!
[[ -z $is_warned$is_cancelled ]] || stop_step

# A signal ends `wait` early. The last call gives the status that the shell has kept.
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?

if [[ -e $LOWMEM_CKPT_MARKER ]]; then
    rm -f -- "$LOWMEM_CKPT_MARKER"
    status=$PREEMPTED
elif [[ -z $is_warned ]] || ((status == 0)); then
    exit "$status" # It has finished or failed.
fi
# A warning outside `fit` leaves no marker, and the last checkpoint stands.
# After SIGTERM the job was cancelled, or else Slurm has preempted it and requeues it by itself.
[[ -n $is_cancelled ]] || scontrol requeue "$SLURM_JOB_ID" || exit
exit "$status"
