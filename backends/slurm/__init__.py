"""Slurm, from a login node: this host, or one reached over SSH."""
