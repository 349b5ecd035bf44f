#!/usr/bin/env bash
# Trains on a Slurm cluster. docs/clusters.md explains it. Submit it from shared storage, with Seatrial on the PATH:
#
#     sbatch --partition gpu train.sh seatrial.yaml [KEY=VALUE ...]
#
# The first nodes of this job train, and the others run one vLLM server on each GPU. The first node also runs the driver
# and Dask's scheduler. The workers need no GPU, and are jobs of their own. To resume a run, submit the same command.
#
#SBATCH --job-name=seatrial
#SBATCH --nodes=4
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Edit these settings, or set them in the environment of sbatch.
: "${TRAINER_NODES:=2}"
: "${WORKER_JOBS:=4}"
: "${WORKER_OPTIONS:=}"  # More options of workers.py, such as: --partition cpu --cores 64
: "${VLLM_PROGRAM:=vllm}"  # vLLM needs an environment of its own.
: "${VLLM_OPTIONS:=}"  # More options of `vllm serve`, such as --enable-return-routed-experts
: "${VLLM_START_SECONDS:=1200}"
: "${SECRETS:=$HOME/.config/seatrial/cluster}"  # Every node must see this folder.

refuse() { echo "Error: $*" >&2; exit 2; }

make_missing_secrets() (
    umask 077
    [ -e "$SECRETS/key.pem" ] || seatrial certificates "$SECRETS"
    for name in ranks vllm; do
        [ -s "$SECRETS/$name.key" ] || python -c 'import secrets; print(secrets.token_hex(32))' >"$SECRETS/$name.key"
    done
)

# These two run on the other nodes. Each reads its key from the file, so that no key passes through Slurm.
join_trainer() {
    SEATRIAL_RANKS_KEY=$(<"$SECRETS/ranks.key") \
        exec torchrun --standalone --nproc-per-node "$2" --max-restarts 100 -m seatrial.trainer.join "$1:29400"
}

serve_model() {
    export VLLM_SERVER_DEV_MODE=1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1
    export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1
    VLLM_API_KEY=$(<"$SECRETS/vllm.key") PYTHONPATH=$1 \
        exec "$VLLM_PROGRAM" serve "${@:2}" --host "$SLURMD_NODENAME" --port $((8000 + SLURM_LOCALID))
}

stop_everything() {
    trap '' TERM
    if [ -n "${driver:-}" ]; then  # The driver goes first, and ends its rollouts while the rest still answer.
        kill "$driver" 2>/dev/null || true
        wait "$driver" || true
    fi
    kill $(jobs -p) 2>/dev/null || true
    wait
}

[ $# -gt 0 ] || refuse "name a config: sbatch train.sh seatrial.yaml"
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
[ "$TRAINER_NODES" -ge 1 ] && [ "$TRAINER_NODES" -lt ${#nodes[@]} ] ||
    refuse "TRAINER_NODES is $TRAINER_NODES. Of the job's ${#nodes[@]} nodes, one must train and one must be left for vLLM."
gpus=${SLURM_GPUS_ON_NODE:?ask for GPUs with --gpus-per-node}
first=${nodes[0]}
rank_nodes=("${nodes[@]:1:TRAINER_NODES-1}")
vllm_nodes=("${nodes[@]:TRAINER_NODES}")

# This also finds a mistake in the config, before anything has started.
lines=$(python -m seatrial.deployments.slurm.vllm_arguments "$@")
mapfile -t vllm_arguments <<<"$lines"
make_missing_secrets
export SECRETS VLLM_PROGRAM
export -f join_trainer serve_model
trap stop_everything EXIT
trap 'exit 1' TERM

seatrial scheduler --host "$first" --certificates "$SECRETS" &
scheduler=$!
python -m seatrial.deployments.slurm.workers "tls://$first:8786" --certificates "$SECRETS" --jobs "$WORKER_JOBS" \
    $WORKER_OPTIONS &
workers=$!

srun --nodes ${#vllm_nodes[@]} --nodelist "$(IFS=,; echo "${vllm_nodes[*]}")" --ntasks $((${#vllm_nodes[@]} * gpus)) \
    --ntasks-per-node "$gpus" --gpus-per-task 1 --cpu-bind none --kill-on-bad-exit=0 --wait 0 --label \
    bash -c 'serve_model "$@"' - "${vllm_arguments[@]}" $VLLM_OPTIONS &
servers=$!

urls=()
for node in "${vllm_nodes[@]}"; do
    for ((gpu = 0; gpu < gpus; gpu++)); do
        urls+=("$node:$((8000 + gpu))")
        until curl --silent --fail --noproxy '*' --max-time 5 --output /dev/null "http://${urls[-1]}/health"; do
            for process in $scheduler $workers $servers; do
                kill -0 "$process" 2>/dev/null || refuse "the scheduler, the workers or vLLM did not start. The cause is above."
            done
            [ $SECONDS -lt "$VLLM_START_SECONDS" ] || refuse "vLLM at ${urls[-1]} did not start in $VLLM_START_SECONDS s."
            sleep 1
        done
    done
done

if [ ${#rank_nodes[@]} -gt 0 ]; then
    srun --nodes ${#rank_nodes[@]} --nodelist "$(IFS=,; echo "${rank_nodes[*]}")" --ntasks ${#rank_nodes[@]} \
        --ntasks-per-node 1 --cpu-bind none --label bash -c 'join_trainer "$@"' - "$first" "$gpus" &
fi

SEATRIAL_RANKS_KEY=$(<"$SECRETS/ranks.key") VLLM_API_KEY=$(<"$SECRETS/vllm.key") seatrial run "$@" \
    "rollout.workers=tls://$first:8786" "rollout.certificates=$SECRETS" \
    "trainer.ranks.nodes=$TRAINER_NODES" "trainer.ranks.per_node=$gpus" "trainer.ranks.address=$first" \
    "trainer.vllm.urls=[$(IFS=,; echo "${urls[*]}")]" &
driver=$!
wait "$driver"
