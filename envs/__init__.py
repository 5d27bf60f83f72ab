"""Environments: pure `(init, step)` pairs in JAX, and simulators that step on the host.

`make` builds an env by name, and `adapt` converts one that you already have. `on_host` and
`as_dm_env` convert an env to another interface. `toy` has tiny envs with known answers,
`wrappers` changes an env, and `timesteps` helps you to write your own.

The other modules are private. `catalog` turns a name or an object into an `EnvFactory`, using an
adapter from `suites`. An env in JAX is then checked by `contract`; a simulator is batched and
seeded by `host`. `native` converts observations and actions for both.
"""

from shoal.envs.catalog import adapt, make
from shoal.envs.host.from_jax import on_host
from shoal.envs.host.to_dm_env import as_dm_env
from shoal.envs.parameters import with_params

__all__ = ["adapt", "as_dm_env", "make", "on_host", "with_params"]
