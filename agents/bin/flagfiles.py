"""Flagfiles, as people write them or paste them from a script.

absl's own reader takes each line as one argument. Here every word that is not a comment, or the
command's own name, becomes part of an argument, or else the file is refused.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shoal.agents.experiment.common import tables
from shoal.blocks.errors import InputError

_MAX_NESTING = 16
_FLAG = re.compile(r"--|-[^\W\d]")
_COMMENT = re.compile(r"\s*#(?!\d)")
_CONTINUATION = re.compile(r"(\\|\s[`^])\s*$")
# Variables, substitutions, redirections, pipes and separators, in a word with no single quotes.
_SHELL_SYNTAX = re.compile(r"\$[\w{(@*]|`|^\d?[<>|&;]|[;&]$")
_SPACE = " \t\N{NO-BREAK SPACE}"
_QUOTED = r"""\$'(?P<escaped>(?:[^'\\]|\\.)*)'|'(?P<single>[^']*)'|"(?P<double>[^"]*)"|['"]"""


class Argument(NamedTuple):
    """One argument of a command.

    Attributes:
      text: the argument itself.
      included_by: the position of each `--flagfile` that leads to it, from the command line in.
      where: its file and line, for messages.
    """

    text: str
    included_by: tuple[int, ...] = ()
    where: str = "the command line"


def _unquoted(match: re.Match[str]) -> str:
    if match.lastgroup is None:
        raise ValueError("No closing quotation")
    if match.lastgroup == "escaped":
        return match["escaped"].encode("latin-1", "backslashreplace").decode("unicode_escape")
    return match[match.lastgroup]


def _words(line: str, is_script: bool) -> Iterator[str]:
    """A line's words, split as a shell would. A backslash is no escape, as in Windows' paths.

    Outside a script, a quote that follows a letter or a digit is text, as in `bob's`.
    """
    line = "" if line.lstrip().startswith(("#", "//")) else _CONTINUATION.sub("", line)
    quoted = re.compile(_QUOTED if is_script else rf"(?<!\w)(?:{_QUOTED})")
    for word in re.finditer(rf"(?:{quoted.pattern}|[^{_SPACE}])+", line):
        if _COMMENT.match(typed := word[0]):
            return
        if _SHELL_SYNTAX.search(quoted.sub(lambda m: m[0] if m["double"] else "''", typed)):
            raise ValueError(f"{typed} needs a shell. If it is plain text, put it in single quotes")
        if typed != "\\":
            yield quoted.sub(_unquoted, typed)


def _flag(words: Sequence[str], takes_others: bool) -> str:
    """A flag and the words of its value as one argument. A path need not be in quotes."""
    if len(words) == 1:
        return words[0]
    name, value = re.split(r"\s*=\s*|\s+", " ".join(words), maxsplit=1)
    *before, last = words
    if value != last and (takes_others or re.search(r"\\ | [^\s=]+=", value)):
        raise ValueError(
            f"it is unclear where the value of {name} ends. Put it in quotes, or put {last!r} on a "
            f"line of its own, and not after {before[-1]!r}"
        )
    return f"{name}={value}"


def _arguments(words: Iterable[str], takes_others: bool) -> Iterator[str]:
    flags: list[list[str]] = []
    for word in words:
        if _FLAG.match(word):
            flags.append([word])
        elif flags:
            flags[-1].append(word)
        else:
            yield word
    yield from (_flag(flag, takes_others) for flag in flags)


def _length_of_command(words: Sequence[str], command: str) -> int:
    """How many of a script's first words are the command's own name."""
    module = f"shoal.agents.bin.{command.removeprefix('shoal-')}"
    if re.fullmatch(rf"(\S*/)?{command}", words[0]):
        return 1
    return 3 if re.fullmatch(rf"(\S*/)?python[\d.]* -m {module}", " ".join(words[:3])) else 0


def _read(path: str, command: str, takes_others: bool) -> Iterator[tuple[str, str]]:
    """Each argument of a file, with where it is."""
    is_script = None
    for number, line in enumerate(tables.read_text(path).splitlines(), start=1):
        where = f"{path}, line {number}"
        try:
            words = list(_words(line, bool(is_script)))
            if words and is_script is None:
                length = _length_of_command(words, command)
                is_script = length > 0
                words = list(_words(line, is_script))[length:]
            # In a script the shell's rules say where a value ends.
            found = words if is_script else list(_arguments(words, takes_others))
        except ValueError as error:
            raise InputError(f"{where}: {error}.") from None
        yield from ((text, where) for text in found)


def expand(
    arguments: Sequence[Argument], command: str, takes_others: bool = False
) -> Iterator[Argument]:
    """The arguments, with the contents of each `--flagfile` in its place.

    Args:
      arguments: those of the command line, or of a flagfile.
      command: its name, with which a file that was pasted from a script begins.
      takes_others: whether it takes arguments that are not flags.
    """
    remaining = enumerate(arguments)
    for position, argument in remaining:
        name, equals, path = argument.text.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        path = path if equals else next(remaining, (0, Argument("")))[1].text
        if not path:
            raise InputError(f"--flagfile needs a file's name, in {argument.where}.")
        if len(argument.included_by) == _MAX_NESTING:
            raise InputError(f"The flagfile {path} includes itself.")
        chain, found = (*argument.included_by, position), _read(path, command, takes_others)
        inner = [Argument(text, chain, where) for text, where in found]
        yield from expand(inner, command, takes_others)
