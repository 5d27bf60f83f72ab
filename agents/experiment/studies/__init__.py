"""Studies: several agents on several tasks, from tuning through final runs to a report.

`design` reads the study's file, and `planning` checks it and turns it into jobs, each an agent on a
task. `records` knows what has been trained and what is left, and `selection` chooses settings from
the tuning runs. `jobs` trains, `launchers` say where, and `reports` compare.
"""
