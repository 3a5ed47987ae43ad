# Data-parallel training on two machines, on CPUs. From this folder: stoker launch task.yaml
# For GPUs, ask for `accelerators`, and use nccl in train.py.
name: torchrun
num_nodes: 2
workdir: .

resources:
  cpus: 1

envs:
  MASTER_PORT: 29500  # two jobs on one host need different ports
  STEPS: 200

setup: pip install torch

run: |
  torchrun --nnodes "$SKYPILOT_NUM_NODES" --node-rank "$SKYPILOT_NODE_RANK" --nproc-per-node 1 \
    --master-addr "$(head -n 1 <<<"$SKYPILOT_NODE_IPS")" --master-port "$MASTER_PORT" \
    train.py
