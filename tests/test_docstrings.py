"""The docstrings' examples run, and the docs build notices what a docstring lacks."""

import doctest
import importlib
import runpy
import textwrap
from pathlib import Path

import griffe
import pytest

ROOT = Path(__file__).parents[1]
CHECK = runpy.run_path(str(ROOT / "docs/docstrings.py"))
# Each module with an example, and how many statements its examples have.
STATEMENTS = {
    ".".join(("shoal", *path.relative_to(ROOT).with_suffix("").parts)): count
    for folder in ("blocks", "envs", "agents")
    for path in sorted((ROOT / folder).rglob("*.py"))
    if (count := path.read_text(encoding="utf-8").count(">>> "))
}


@pytest.mark.parametrize("name", STATEMENTS)
def test_the_examples_print_what_they_show(name):
    module = importlib.import_module(name.removesuffix(".__init__"))
    failed, attempted = doctest.testmod(
        module, verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    assert (failed, attempted) == (0, STATEMENTS[name])


def test_the_examples_are_found():
    assert len(STATEMENTS) >= len(CHECK["NEED_EXAMPLE"])
    assert sum(STATEMENTS.values()) > 100


def problems(source, need_example=(), need_paper=()):
    files = {
        "__init__.py": "from library._private import f\n__all__ = ['f']",
        "_private.py": 'def f() -> None:\n  """Does nothing."""\ndef hidden(x): ...',
        "block.py": textwrap.dedent(source),
    }
    with griffe.temporary_visited_package("library", files) as package:
        return list(CHECK["problems"](package, need_example, need_paper))


def test_a_documented_module_passes():
    source = '''
        """See "A Title" (Author and Other,
        2020)."""
        import dataclasses
        __all__ = ["Hypers", "make", "Counter"]
        @dataclasses.dataclass
        class Hypers:
            """Settings."""
            rate: float
        def make(x, *rest, scale=1, **options) -> int:
            """Scales.

            Args:
              x: a number.
              *rest: more numbers.
              scale: a factor, whose description
                takes two lines.
              **options: ignored.

            Returns:
              The product.

            Examples:
              >>> make(1)
              1
            """
        class Counter:
            """Counts.

            Args:
              start: the first number.
            """
            def __init__(self, start): ...
            def _advance(self, by): ...
            @property
            def value(self) -> int: ...
            def numbers(self) -> Iterator[int]:
                """Counts up.

                Yields:
                  Each number.
                """
        def not_exported(x): ...
    '''
    assert problems(source, ["library.block"], ["library.block"]) == []


def test_each_omission_is_named():
    source = '''
        __all__ = ["bare", "partial", "Counter", "Hypers", "make", "shown"]
        from library._private import hidden as make
        def bare(): ...
        def partial(x, y, *, z) -> int:
            """Adds.

            Args:
              x: a number.
              w: another.
            """
        class Counter:
            """Counts."""
            def __init__(self, start): ...
            def __call__(self, by) -> None:
                """Advances."""
            @staticmethod
            def parse(text) -> None:
                """Parses."""
        def shown() -> None:
            """Shows.

            >>> shown()
            """
    '''
    assert [line.removeprefix("library.block") for line in problems(source)] == [
        ".Hypers: is in __all__, but is neither defined nor imported",
        ': cites no paper, as in: See "Title" (Author et al., 2020)',
        ".bare: has no docstring",
        ".partial: Args lacks y, z",
        ".partial: Args has w, which it does not take",
        ".partial: lacks Returns or Yields",
        ".Counter: Args lacks start",
        ".Counter.__call__: Args lacks by",
        ".Counter.parse: Args lacks text",
        ".make: has no docstring",
        ".shown: its example needs the heading `Examples:`, to be shown as code",
    ]


def test_a_listed_module_must_exist_and_have_its_example_and_its_papers():
    source = '__all__ = ["loss"]\ndef loss() -> None:\n  """A loss (since 2020)."""'
    assert problems(source, ["library.block", "library.gone"], ["library.block"]) == [
        "library.gone: is listed in docs/docstrings.py, but is not a public module",
        'library.block.loss: cites no paper, as in: See "Title" (Author et al., 2020)',
        "library.block: has no example",
    ]
