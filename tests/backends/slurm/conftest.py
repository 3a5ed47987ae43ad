from tests.backends.slurm.harness import account, harness  # noqa: F401
