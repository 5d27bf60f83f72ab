"""Pure functions of arrays and pytrees: no I/O, no flags and no environment suite.

Import the module that you need, as in `from shoal.blocks import losses`. Keys come first and state
is returned first. Envs, actors, networks and distributions handle one example, and callers vmap.
"""
