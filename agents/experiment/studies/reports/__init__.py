"""A study's report: a comparison for each answer, what tuning gained, and the methods."""
