#!/usr/bin/env bash
# sbatch scripts/slurm.sbatch [overrides], with deepinv installed and on the PATH of every node.
# Near its time limit the job saves and requeues itself. After a pre-emption Slurm requeues it.
#SBATCH --job-name=deepinv
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180
set -uo pipefail
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=150 # seconds to save in; older versions of torchrun give 30
# If a node's name resolves to its loopback, also export GLOO_SOCKET_IFNAME=<its network interface>.

# torchrun would restart a job that ends with 2 or 3, and return 1. The ranks write those here.
DEEPINV_STATUS_FILE=$(mktemp) || exit
export DEEPINV_STATUS_FILE
trap 'rm -f "$DEEPINV_STATUS_FILE"' EXIT

requeue=false
# shellcheck disable=SC2317 # the trap calls it
on_time_limit() {
    requeue=true
    scancel --signal=TERM "$SLURM_JOB_ID" # reaches the step, and not this script
}
trap on_time_limit USR1

host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# A requeued job keeps its id, and so its folder. An output_dir among the overrides wins.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=0 \
    torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc_per_node=gpu --max-restarts=3 \
    --rdzv-backend=c10d --rdzv-endpoint="$host:$((20000 + SLURM_JOB_ID % 10000))" \
    --rdzv-id="$SLURM_JOB_ID" \
    -m deepinv "output_dir=outputs/slurm-$SLURM_JOB_ID" "$@" &
step=$!
wait "$step"
status=$?
if "$requeue"; then
    wait "$step" # the signal ended the first wait, and the ranks are still saving
fi
if [ -s "$DEEPINV_STATUS_FILE" ]; then
    read -r status <"$DEEPINV_STATUS_FILE"
elif "$requeue"; then
    scontrol requeue "$SLURM_JOB_ID"
    status=$?
fi
exit "$status"
