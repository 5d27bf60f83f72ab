"""Environments, as pure `(init, step)` pairs.

`make` builds one by name, and `adapt` wraps a gymnax, Jumanji or Brax env that you already have.
`toy` holds tiny envs with known answers, and `timesteps` helps to write your own. A suite is
imported only when it is asked for, because importing one starts JAX's backend.
"""

from shoal.envs.catalog import adapt, make
from shoal.envs.parameters import with_params

__all__ = ["adapt", "make", "with_params"]
