#!/usr/bin/env bash
# Usage: sbatch slurm.sh train paper data=... model=... out=...
#
# Starts Ray on the allocation and runs the command on it. Near the time limit the run saves and stops, and the same
# sbatch line resumes it. On one node, the --signal line and `exec contour-rl "$@"` are enough. This file has not
# been run on Slurm.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --signal=B:TERM@300
#SBATCH --requeue
set -euo pipefail

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled://
head=$(hostname --ip-address | cut -d' ' -f1)  # A batch script runs on the allocation's first node.
port=$((20000 + SLURM_JOB_ID % 10000))
# Ray asks cloud metadata servers where it is, unless this file is in its home. The workers need nothing from yours.
ray_home=$HOME/.cache/contour-rl/ray-home
mkdir -p "$ray_home"
echo '{}' >"$ray_home/ray_bootstrap_config.yaml"
ray=(env HOME="$ray_home" PYTHONUSERBASE="$(python -c 'import site; print(site.getuserbase())')" ray start)
node=(--num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="$SLURM_GPUS_ON_NODE" --block)
srun=(srun --cpus-per-task="$SLURM_CPUS_PER_TASK")  # Since Slurm 22.05, srun does not inherit it from sbatch.

"${srun[@]}" --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" \
  "${ray[@]}" --head --node-ip-address="$head" --port="$port" --include-dashboard=false "${node[@]}" &
for _ in {1..60}; do ray health-check --address="$head:$port" 2>/dev/null && break || sleep 2; done
others=$((SLURM_JOB_NUM_NODES - 1))
if ((others)); then
  "${srun[@]}" --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" --no-kill \
    "${ray[@]}" --address="$head:$port" "${node[@]}" &
fi

exec contour-rl "$@" cluster.address="$head:$port" cluster.gpus=$((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE))
