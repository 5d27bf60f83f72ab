"""Reading flagfiles, as people write them or paste them from a script.

absl's own reader takes each line as one argument. Here every word that is not a comment, or the
command's own name, becomes part of an argument, or else the file is refused.
"""

import io
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from shoal.agents.experiment import InputError

_MAX_NESTING, _MAX_CHARACTERS = 16, 256 * 2**20
_SPACE = " \t\N{NO-BREAK SPACE}"
# shlex splits and unquotes, but it knows neither of these. The first is bash's $'a\tb', in which
# best.flags has text that cannot be printed. The second is what only a shell could act on:
# variables, substitutions, redirections, pipes and separators.
_ESCAPED = re.compile(r"""([^\s'"$]*)\$'((?:[^'\\]|\\.)*)'""")
_SHELL_SYNTAX = re.compile(r"\$[\w{(@*']|`|^\d?[<>|&;]|[;&]$")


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


def _first_word(text: str, is_script: bool) -> tuple[str, str]:
    """Returns a text's first word, unquoted, and the rest."""
    if escaped := _ESCAPED.match(text):
        decoded = escaped[2].encode("latin-1", "backslashreplace").decode("unicode_escape")
        text = shlex.quote(escaped[1] + decoded) + text[escaped.end() :]
        is_script = True
    lexer = shlex.shlex(stream := io.StringIO(text), posix=True)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = _SPACE, True, ""
    lexer.escape = ""  # Windows' paths have backslashes.
    before_quote = text.replace('"', "'").partition("'")[0]
    if not is_script and re.fullmatch(r"\S*\w", before_quote):
        lexer.quotes = ""  # It is an apostrophe, as in bob's.
    word = lexer.get_token() or ""
    typed = text[: stream.tell()].rstrip(_SPACE)
    # Only single quotes keep text from a shell.
    exposed = re.sub(r"""("[^"]*")|'[^']*'""", lambda m: m[1] or "'", typed)
    if _SHELL_SYNTAX.search(exposed if lexer.quotes else typed):
        raise ValueError(f"{typed} needs a shell. If it is plain text, put it in single quotes")
    if not lexer.quotes and re.search(r"""\W['"]""", typed):
        raise ValueError(f"it is unclear which quotes in {typed} are text. Quote all of the value")
    return word, stream.read()


def _words(line: str, is_script: bool) -> Iterator[str]:
    """Splits a line as a shell would, up to a comment or a mark that continues the line."""
    rest = line.rstrip().removesuffix("\\")
    if rest.lstrip().startswith(("#", "//")):
        return
    while (rest := rest.lstrip(_SPACE)) not in ("", "^", "`"):
        if rest.startswith("#") and not rest[1:2].isdigit():
            return
        is_backslash = rest.split(maxsplit=1)[:1] == ["\\"]
        word, rest = _first_word(rest, is_script)
        if not is_backslash:
            yield word


def _flag(words: Sequence[str], takes_others: bool) -> str:
    """Joins a flag and the words of its value into one argument, so a path needs no quotes."""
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
        if word.startswith("--") or (word[:1] == "-" and word[1:2].isidentifier()):
            flags.append([word])
        elif flags:
            flags[-1].append(word)
        else:
            yield word
    yield from (_flag(flag, takes_others) for flag in flags)


def _length_of_command(words: list[str], command: str) -> int:
    """Returns how many of a script's first words are the command's own name."""
    program, module = Path(words[0]).name, f"shoal.agents.bin.{command.removeprefix('shoal-')}"
    if program.rstrip("0123456789.") == "python" and words[1:3] == ["-m", module]:
        return 3
    return int(program == command and not words[0].startswith("-"))


def _lines(path: str) -> list[str]:
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    if len(text) > _MAX_CHARACTERS:
        raise InputError(f"{path} is longer than the limit of {_MAX_CHARACTERS:,} characters.")
    return text.splitlines()


def _read(path: str, command: str, takes_others: bool) -> Iterator[tuple[str, str]]:
    """Yields each argument of a file, with its file and line."""
    is_script = None
    for number, line in enumerate(_lines(path), start=1):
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
    """Yields the arguments, with the contents of each `--flagfile` in its place.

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
