"""Hyperparameter search: a method proposes trials, and the objective trains them in batches."""
