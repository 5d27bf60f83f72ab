"""Compiling, advancing and evaluating runs. Nothing here writes a file.

`advance` is the training loop. `sources` chooses where rollouts come from: `device` or `host`.
"""
