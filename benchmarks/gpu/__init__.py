"""The rows of the CUDA kernels, and their contenders: chains of nodes, replayed as CUDA graphs."""
