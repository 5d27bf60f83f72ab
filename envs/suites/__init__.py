"""An adapter for each suite of environments.

`brax` and `dm_env` are single modules. `gymnax`, `jumanji`, `gymnasium` and `envpool` are packages,
each entered through its `adapter`. The adapters share `converters`, `gym_spaces` and `wrappers`.

`catalog` imports an adapter only when it is needed, because importing gymnax or Jumanji starts
JAX's backend. So no `__init__.py` here imports anything.
"""
