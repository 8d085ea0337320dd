"""Benchmarks against the fastest peers. `python -m benchmarks.gpu --help` says how to run the operators on a GPU."""
