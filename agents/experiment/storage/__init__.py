"""The run directory on disk. docs/run-directory.md gives its format.

`directory` writes one and `stored` reads one. The other modules each know one kind of file.
"""
