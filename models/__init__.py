"""Scripts that write the models used by the demo, the tests and the benchmarks."""
