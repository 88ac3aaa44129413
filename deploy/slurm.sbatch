#!/bin/bash
# The trainer and the publisher run on the job's first host, and a node on each of the others.
#   sbatch deploy/slurm.sbatch RUN_DIR python train.py ...
# The trainer writes checkpoints to RUN_DIR. Engines on the other hosts load $STATE/node/current.
#SBATCH --job-name=pulsecast
#SBATCH --nodes=3
#SBATCH --exclusive
set -euo pipefail

run_dir=$1
shift
export STATE=${STATE:-/tmp/pulsecast-$SLURM_JOB_ID} # on each host's own disk
port=$((20000 + SLURM_JOB_ID % 10000))
invite=$run_dir/.invite-$SLURM_JOB_ID # which the hosts share
mkdir -p "$run_dir"
trap 'jobs -p | xargs -r kill; wait; rm -f "$invite"' EXIT

(umask 077 && pulsecast init --dir "$STATE/publisher" --listen "/ip4/${LISTEN:-0.0.0.0}/tcp/$port" >"$invite")
pulsecast publish "$run_dir" --dir "$STATE/publisher" &

others=$((SLURM_JOB_NUM_NODES - 1))
srun --overlap --no-kill --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" \
    --cpus-per-task="$SLURM_CPUS_ON_NODE" \
    pulsecast node --bootstrap "$invite" --dir "$STATE/node" --listen "/ip4/${LISTEN:-0.0.0.0}/tcp/0" &

"$@"
pulsecast timeline --dir "$STATE/publisher" --report "$run_dir/timeline.html"
