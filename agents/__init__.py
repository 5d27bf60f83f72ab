"""Learning rules, one to a file, each with a `Config`, `Hypers` and `make`.

`presets` holds their tuned settings, `experiment` runs them, and `bin` holds the binaries.
"""
