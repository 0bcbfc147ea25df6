"""Benchmarks against the fastest other kernels. Run `python -m benchmarks --help`."""
