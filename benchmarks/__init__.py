"""Measures the kernels and whole models against the fastest peers, on the CPU and on a GPU, and holds the targets.

Every answer is checked before it is timed, and the contenders of a row take turns.
"""
