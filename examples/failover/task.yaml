# One job that goes wherever there is room, and takes its checkpoint along. It needs a `k8s`, a
# `slurm` and an `ssh` infra in config.yaml. From the top of the clone:
#   stoker launch examples/failover/task.yaml
# Evict its pod and it resumes on Slurm; preempt it there and it finishes on an SSH host.
name: failover

resources:
  ordered:
    - infra: k8s
    - infra: slurm
    - infra: ssh

workdir: examples/failover

envs:
  BLOCKS: 50
  PAUSE: 5  # seconds after each block, to leave you time to interfere

run: bash primes.sh
