#!/bin/bash
# Trains across time limits: shortly before each, the newest save goes to disk and the job is queued again.
#   sbatch deploy/slurm/train.sbatch train.py /shared/runs/gpt
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

# An agent of this job's own: one that another job started would end with that job.
export FLASHCKPT_SHM_DIR="/dev/shm/flashckpt-$UID-job-$SLURM_JOB_ID"
export FLASHCKPT_RUNTIME_DIR="$FLASHCKPT_SHM_DIR/run"
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

out_of_time=false
# Without --batch, scancel signals the launchers and not this script.
trap 'out_of_time=true; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
# On preemption and on scancel, Slurm signals the launchers itself. Stay until they have written.
trap : TERM

# No launcher may be killed because another has finished writing first.
srun --kill-on-bad-exit=0 --wait=0 \
    flashckpt run --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${NPROC_PER_NODE:-gpu}" \
    --rdzv-backend=c10d --rdzv-endpoint="$first_node:$((20000 + SLURM_JOB_ID % 10000))" \
    --rdzv-id="$SLURM_JOB_ID" --max-restarts=3 --grace-period=270 "$@" &
step=$!

# A trap interrupts `wait`. The last one gives srun's own status.
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?

# Slots would stay until a reboot. An agent that has outlived the step ends when its runtime folder goes.
srun rm -rf -- "$FLASHCKPT_RUNTIME_DIR" "$FLASHCKPT_SHM_DIR"

if $out_of_time && ((status != 0)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
