"""The rows of the CPU kernels, and their contenders."""
