"""Envs that step on the host, outside JAX.

`simulators` batches Python envs into a `Pool`, `seeding` gives each its own random numbers, and
`pools` has the array helpers that all pools share. `from_jax` steps a JAX env from the host, and
`to_dm_env` presents any env as a `dm_env.Environment`.
"""
