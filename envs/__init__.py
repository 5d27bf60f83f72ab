"""Environments: pure `(init, step)` pairs, and simulators that step on the host.

`make` builds one by name, and `adapt` wraps one of another suite that you already have. `on_host`
and `as_dm_env` give one another interface. `toy` holds tiny envs with known answers, and
`timesteps` helps to write your own. A suite is imported only when it is asked for, because
importing one starts JAX's backend.
"""

from shoal.envs.catalog import adapt, make
from shoal.envs.host.from_jax import on_host
from shoal.envs.host.to_dm_env import as_dm_env
from shoal.envs.parameters import with_params

__all__ = ["adapt", "as_dm_env", "make", "on_host", "with_params"]
