"""Benchmarks. `python -m bench` prints the figures in docs/performance.md."""
