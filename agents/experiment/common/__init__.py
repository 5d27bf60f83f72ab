"""Plumbing that knows nothing of experiments: text, files, the machine, and compilation."""
