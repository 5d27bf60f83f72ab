"""The adapter for Jumanji.

`adapter` builds the `Env`. `sizes` rejects settings that Jumanji cannot handle, `structure` says
which features are sets, graphs and grids, and `rendering` makes videos.
"""
