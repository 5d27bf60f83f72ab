"""Building blocks: pure functions of arrays and pytrees, with no I/O, flags or environment suite.

Import the module that you need, as in `from shoal.blocks import losses`. A random key is the first
argument, and a new state is the first result. Envs, actors, networks and distributions handle one
example; use `jax.vmap` for a batch. In shapes, T is time, B is envs and A is actions.
"""
