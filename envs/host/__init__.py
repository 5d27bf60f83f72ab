"""What the adapters of simulators on the host share: pools of envs, and their seeding."""
