"""What the binaries share: parsing flags, help, and showing mistakes with no traceback."""

import atexit
import functools
import gc
import inspect
import io
import sys
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from typing import Any

from absl import flags

from shoal.agents.bin import flagfiles, repeats
from shoal.agents.experiment import InputError, Option
from shoal.blocks.errors import did_you_mean


def entry(name: str, text: str) -> str:
    """Formats a name and its meaning as lines of `--help`."""
    first = f"  {name:<26}" if len(name) < 26 else f"  {name}\n{'':28}"
    lines = textwrap.wrap(text, 72, break_on_hyphens=False)
    return (first + f"\n{'':28}".join(lines)).rstrip()


def _is_required(option: Option) -> bool:
    return option.default is inspect.Parameter.empty


class Command:
    """A binary's flags. Each binary has its own set, so that one process can import them all."""

    def __init__(self, name: str, usage: str, only_flags: bool = False) -> None:
        self.name, self._usage, self._only_flags = name, usage, only_flags
        self.flags = flags.FlagValues()
        self.flags.set_gnu_getopt()
        self._help: list[str] = []
        self._options: dict[str, Option] = {}

    def _describe(self, name: str, help: str, default: Any = None) -> None:
        self._help.append(entry(name, help if default is None else f"{help} Default: {default}."))

    def text(self, name: str, metavar: str, help: str, default: Any = None) -> None:
        """Defines a flag that takes a value. `experiment` reads and checks the text."""
        flags.DEFINE_string(name, None if default is None else str(default), help, self.flags)
        self._describe(f"--{name}={metavar}", help, default)

    def options(self, declared: Mapping[str, Option], defaults: bool = True) -> None:
        """Defines a flag for each option that has one. `given` returns their values.

        Args:
          declared: the options by name, as `RunOptions.describe()` returns them.
          defaults: whether the help shows each default, or says that the option is required.
        """
        for name, option in declared.items():
            if option.metavar is None:
                continue
            self._options[name] = option
            if option.repeated_flag:
                self.repeated(option.repeated_flag, option.metavar, option.help)
            elif not option.metavar:
                self.switch(name, option.help)
            elif defaults and _is_required(option):
                self.text(name, option.metavar, f"{option.help} Required.")
            else:
                self.text(name, option.metavar, option.help, option.default if defaults else None)

    def given(self) -> dict[str, Any]:
        """Returns the declared options whose flags were given, as keyword arguments."""
        values: dict[str, Any] = {}
        for name, option in self._options.items():
            flag = self.flags[option.repeated_flag or name]
            if flag.present and option.repeated_flag:
                values[name] = repeats.assignments(flag.name, flag.value or ())
            # An unset variable in a script leaves `--env=`, which counts as no flag.
            elif flag.present and (flag.value or not _is_required(option)):
                values[name] = flag.value
        return values

    def parameters(
        self, described: Mapping[str, tuple[str, str]], signature: inspect.Signature
    ) -> None:
        """Defines flags for a function's parameters, from each one's (metavar, help)."""
        for name, (metavar, help) in described.items():
            default = signature.parameters[name].default
            self.text(name, metavar, help, None if default is inspect.Parameter.empty else default)

    def repeated(self, name: str, metavar: str, help: str) -> None:
        """Defines a flag that may be given many times."""
        flags.DEFINE_multi_string(name, [], help, self.flags)
        self._describe(f"--{name}={metavar}", f"{help} Repeatable.")

    def switch(self, name: str, help: str) -> None:
        """Defines a flag that is off unless it is given."""
        flags.DEFINE_bool(name, False, help, self.flags)
        self._describe(f"--{name}", help)

    def help(self) -> str:
        """Returns the usage, and the flags in the order of their definition."""
        flagfile = entry(
            "--flagfile=FILE", "Reads more flags from a file. Later flags override it."
        )
        return "\n".join(
            [textwrap.dedent(self._usage).strip(), "", "Flags:", *self._help, flagfile]
        )

    def _hint(self, unknown: str) -> str:
        """Suggests what to use in place of an unknown flag."""
        if unknown == "seed" and "first_seed" in self.flags:
            return "--seeds is how many there are, and --first_seed is the first."
        if unknown == "sweep" and "space" in self.flags:
            return "Use --space=NAME=choice:A,B."
        otherwise = f"See {self.name} --help."
        if "set" in self.flags:
            otherwise = f"For a setting, say --set={unknown}=VALUE. {otherwise}"
        # Without their dashes, which would make any two names seem nearer.
        return did_you_mean(unknown, self.flags, otherwise).replace("mean '", "mean '--")

    def _with_underscores(self, argument: flagfiles.Argument) -> flagfiles.Argument:
        """Reads --dry-run as --dry_run, and so for every flag."""
        name, equals, value = argument.text.partition("=")
        spelt = name[2:].replace("-", "_")
        is_flag = name.startswith("--") and spelt in self.flags
        return argument._replace(text=f"--{spelt}{equals}{value}") if is_flag else argument

    def _parse(self, arguments: Sequence[str]) -> list[str]:
        typed = [*map(flagfiles.Argument, arguments)]
        expanded = flagfiles.expand(typed, self.name, takes_others=not self._only_flags)
        given = list(repeats.with_values(map(self._with_underscores, expanded), self.flags))
        try:
            others = self.flags([self.name, *repeats.resolve(given, self.flags)])[1:]
        except flags.UnrecognizedFlagError as error:
            hint = self._hint(error.flagname)
            raise InputError(f"Unknown flag --{error.flagname}. {hint}") from None
        except flags.Error as error:
            raise InputError(f"{error}.") from None
        if others and self._only_flags:
            stray = next(argument for argument in given if argument.text == others[0])
            hint = ", and a title or a comment starts with #" if stray.included_by else ""
            raise InputError(
                f"Unexpected argument {stray.text!r} in {stray.where}. Flags have the form "
                f"--NAME=VALUE{hint}."
            )
        return others

    def run(
        self,
        arguments: Sequence[str] | None,
        main: Callable[[Any, list[str]], int],
        more_help: Callable[[Any], str] = lambda _: "",
    ) -> int:
        """Calls `main` with the flags and the other arguments, and returns the exit status."""
        flags.DEFINE_bool("help", False, "Shows this help.", self.flags, short_name="h")
        flags.DEFINE_bool("version", False, "Shows Shoal's version.", self.flags)
        if arguments is None:
            # The process is ours. Imports and tracing make millions of objects that all stay alive,
            # and Python would search them for garbage again and again, and once more at exit. That
            # costs 1.3 s of CPU time in the README's first example.
            gc.freeze()
            gc.set_threshold(100_000)
            atexit.register(gc.freeze)
        if isinstance(sys.stdout, io.TextIOWrapper):
            # A label that the terminal cannot encode must not end a command whose work is done.
            sys.stdout.reconfigure(errors="backslashreplace")
        with warnings.catch_warnings():
            say_once = functools.cache(lambda text: print(f"Warning: {text}", file=sys.stderr))
            warnings.showwarning = lambda text, *_: say_once(str(text))
            try:
                others = self._parse(sys.argv[1:] if arguments is None else arguments)
                if self.flags.version:
                    print(metadata.version("shoal-rl"))
                elif self.flags.help:
                    print(f"{self.help()}\n{more_help(self.flags)}".rstrip())
                else:
                    return main(self.flags, others)
            except InputError as error:
                print(f"{self.name}: {error}", file=sys.stderr)
                return 2
            except OSError as error:
                place = f"{error.filename}: " if error.filename else ""
                print(f"{self.name}: {place}{error.strerror or error}.", file=sys.stderr)
                return 1
            except KeyboardInterrupt:
                return 130
        return 0
