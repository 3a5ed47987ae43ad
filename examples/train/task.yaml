# From the top of the clone: stoker launch examples/train/task.yaml
# Kill the training process or its machine midway, and it goes on from its last checkpoint.
name: train

workdir: examples/train

envs:
  EPOCHS: 60

resources:
  job_recovery:
    recover_on_exit_codes: [137, 143]  # killed, rather than failed

run: python3 train.py
