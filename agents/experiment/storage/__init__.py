"""The run directory on disk. docs/run-directory.md has its format.

`writer` writes one and `reader` reads one. The other modules each know one kind of file.
"""
