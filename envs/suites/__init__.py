"""An adapter for each suite of environments.

`gymnax`, `jumanji`, `pgx`, `gymnasium` and `envpool` are packages, each entered through its
`adapter`. The other suites are single modules. The adapters share `converters`, `gym_spaces`,
`minatar` and `wrappers`.

`catalog` imports an adapter only when it is needed, because importing gymnax or Jumanji starts
JAX's backend. So no `__init__.py` here imports anything.
"""
