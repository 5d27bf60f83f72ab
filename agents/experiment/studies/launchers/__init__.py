"""Where a study's jobs run: in this process, or under SLURM."""
