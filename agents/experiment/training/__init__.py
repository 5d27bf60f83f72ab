"""`train` and `resume`: from options to a finished run directory."""
