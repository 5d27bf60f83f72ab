"""Hyperparameter search: a method asks for trials, and the objective trains them in batches."""
