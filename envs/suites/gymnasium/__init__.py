"""The adapter for Gymnasium.

`adapter` builds a `HostEnv` from a single env, and `vector` from a vector env. `copying` makes
copies of an env that was passed as an object.
"""
