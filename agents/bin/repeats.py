"""Flags that are given more than once. absl would keep the last one silently."""

from collections.abc import Iterable, Iterator

from absl import flags

from shoal.agents.bin.flagfiles import Argument
from shoal.agents.experiment import InputError

# These are repeated for different names, as in --set=NAME=VALUE.
_BY_NAME = ("set", "sweep", "space")
# A setting is either set or swept, so each of these overrides the other.
_OVERRIDES = {"--set": "--sweep", "--sweep": "--set"}


def assignments(flag: str, items: Iterable[str]) -> dict[str, str]:
    """Reads the values of a repeated flag, each of which is NAME=TEXT, into a dict."""
    found: dict[str, str] = {}
    for item in items:
        name, equals, text = (part.strip() for part in item.partition("="))
        if not (name and equals):
            raise InputError(f"--{flag}={item} must have the form --{flag}=NAME=VALUE.")
        if found.setdefault(name, text) != text:
            raise InputError(f"--{flag}={name} is given twice, as {found[name]!r} and as {text!r}.")
    return found


def _name(text: str) -> str:
    return text.partition("=")[0].lstrip("-") if text.startswith("-") else ""


def with_values(arguments: Iterable[Argument], known: flags.FlagValues) -> Iterator[Argument]:
    """Yields the arguments, with each `--NAME VALUE` as `--NAME=VALUE`."""
    remaining = iter(arguments)
    for argument in remaining:
        name = _name(argument.text)
        if name in known and not known[name].boolean and "=" not in argument.text:
            value = next(remaining, None)
            if not value or value.included_by != argument.included_by or value.text[:2] == "--":
                raise InputError(f"--{name} has no value, in {argument.where}.")
            argument = argument._replace(text=f"--{name}={value.text}")
        yield argument


def _assignment(text: str, known: flags.FlagValues) -> tuple[str, str] | None:
    """Returns what an argument sets and its value, or None if it can be repeated freely."""
    name, (_, equals, value) = _name(text), text.partition("=")
    if name not in known:
        negated = name.removeprefix("no")
        return (f"--{negated}", "false") if negated in known and known[negated].boolean else None
    if name in _BY_NAME:
        setting, _, value = value.partition("=")
        return f"--{name}={setting.strip()}", value.strip()
    if isinstance(known[name], flags.MultiFlag):
        return None
    return f"--{name}", value if equals else "true"


def _is_outside(argument: Argument, earlier: Argument) -> bool:
    """Returns whether the earlier argument's flagfile has ended."""
    return earlier.included_by != argument.included_by[: len(earlier.included_by)]


def resolve(arguments: Iterable[Argument], known: flags.FlagValues) -> list[str]:
    """Returns the arguments that apply. What follows a `--flagfile` overrides what is in it.

    Raises:
      InputError: if a flag has two values in any other way.
    """
    kept: dict[str | int, tuple[Argument, str]] = {}
    for position, argument in enumerate(arguments):
        key, value = _assignment(argument.text, known) or (position, "")
        first, former = kept.get(key, (argument, value))
        has_ended = _is_outside(argument, first)
        if former != value and not has_ended:
            places = " and ".join(dict.fromkeys((first.where, argument.where)))
            raise InputError(
                f"{key} is given twice, as {former!r} and as {value!r}, in {places}. "
                + _remedy(str(key), first.included_by != argument.included_by, known)
            )
        flag, _, setting = str(key).partition("=")
        overridden = f"{_OVERRIDES.get(flag)}={setting}"
        if overridden in kept and _is_outside(argument, kept[overridden][0]):
            del kept[overridden]
        if has_ended or key not in kept:
            kept[key] = argument, value
    return [argument.text for argument, _ in kept.values()]


def _remedy(key: str, precedes_file: bool, known: flags.FlagValues) -> str:
    if precedes_file:
        return "To override a flagfile, put the flag after --flagfile."
    if key in ("--agent", "--env"):
        return "Run the command once for each."
    if key.startswith("--set=") and "sweep" in known:
        return f"To try both, use --sweep={key.removeprefix('--set=')}=A,B."
    if key.startswith("--sweep="):
        return "Give its values once, joined by commas."
    return "Give it once."
