"""Flagfiles, as people write and save them. absl's own reader takes each line as it stands."""

import re
from collections.abc import Collection, Iterator, Sequence

from shoal.agents.experiment import tables
from shoal.blocks.errors import InputError

_MAX_NESTING = 16
_COMMENT_OR_BACKSLASH = re.compile(r"^(#|//).*|(^|\s)\\$")
_FLAG = re.compile(
    r"""(--?[\w-]+)
    (?: (?: \s*=\s* | \s+(?!\s|--|\#) )
        ( "[^"]*" | '[^']*' | .*? ) )?      # An unquoted path may have spaces in it.
    (?: \s+(?=--) | \s+\#(?!\d).* | $ )     # The next flag, a comment, or the end.
    """,
    re.VERBOSE,
)
_ASSIGNMENT = re.compile(r"""["']?-+\w|[\w.]+\s*=""")


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def _arguments(line: str) -> Iterator[str]:
    line, at = _unquoted(line), 0
    while match := _FLAG.match(line, at):
        yield match[1] if match[2] is None else f"{match[1]}={_unquoted(match[2])}"
        at = match.end()
    if line[at:]:
        yield line[at:]


def _is_title(line: str, names: Collection[str]) -> bool:
    """Whether a line is neither a flag, nor one that lacks its dashes."""
    first, *others = line.split()
    return not (_ASSIGNMENT.match(line) or (first.casefold() in names and len(others) < 2))


def _read(path: str, names: Collection[str] | None) -> list[str]:
    lines = (line.strip() for line in tables.read_text(path).splitlines())
    found: list[str] = []
    for line in filter(None, (_COMMENT_OR_BACKSLASH.sub("", line).strip() for line in lines)):
        if found or names is None or not _is_title(line, names):
            found += _arguments(line)
    return found


def expand(arguments: Sequence[str], names: Collection[str] | None, depth: int = 0) -> list[str]:
    """The arguments, with the contents of each `--flagfile` in its place.

    Args:
      arguments: those of the command.
      names: its flags, if it takes nothing else. Other text above a file's flags is then a title.
      depth: how many flagfiles this is inside.
    """
    expanded, remaining = [], iter(arguments)
    for argument in remaining:
        name, equals, path = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            expanded.append(argument)
        elif depth == _MAX_NESTING:
            raise InputError(f"The flagfile {path} includes itself.")
        else:
            expanded += expand(
                _read(path if equals else next(remaining, ""), names), names, depth + 1
            )
    return expanded
