"""Parameters of which CI runs a few, and `make test-exhaustive` the rest."""

import pytest


def quick_for(quick, names, values=None):
    """A parameter for each name, with the values that `values(name)` gives, or else the name."""
    assert set(quick) <= set(names)
    return [
        pytest.param(
            *(values(name) if values else [name]),
            id=name,
            marks=() if name in quick else pytest.mark.exhaustive,
        )
        for name in names
    ]
