"""`search`: from a user's arguments to a finished search."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from shoal.agents.experiment.common import console, files, jax_modes, outputs, parsing
from shoal.agents.experiment.training import api
from shoal.agents.experiment.tuning import exploring, records, retests, schedules, setups
from shoal.agents.experiment.tuning.outcomes import Search
from shoal.agents.experiment.tuning.records import Journal
from shoal.agents.experiment.tuning.setups import Setup
from shoal.blocks.errors import InputError

_OF_THE_CALL = ("out", "resume", "verbose")


def search(
    agent: Any,
    env: Any,
    *,
    steps: int | float | str,
    space: Mapping[str, Any] | None = None,
    method: Any = "sobol",
    trials: int | str = 64,
    trials_at_once: int | str = 16,
    measure: str = "final",
    finalists: int | str = 3,
    retest_seeds: int | str = 8,
    pbt_rounds: int | str = 10,
    search_seed: int | str = 0,
    storage: str | None = None,
    seeds: int | str = 1,
    first_seed: int | str = 0,
    settings: Mapping[str, Any] | None = None,
    preset: str = "auto",
    network: Callable[..., Any] | None = None,
    optimizer: Callable[..., Any] | None = None,
    log_every: int | float | str | None = None,
    eval_every: int | float | str = 0,
    eval_when: str = "during",
    eval_episodes: int | str = 128,
    eval_seed: int | str = 0,
    eval_actions: str = "greedy",
    eval_max_steps: int | str = 0,
    checkpoint_every: int | float | str | None = None,
    memory_limit: int | float | str | None = None,
    devices: int | str | None = None,
    out: files.PathLike | None = None,
    resume: bool = False,
    tensorboard: bool = False,
    verbose: bool = True,
) -> Search:
    """Searches for the best settings, and trains the best few again on seeds that none has had.

    The settings that you already have, from the preset and `settings`, are always trained with
    those few, and win unless one of them does better. A name in both `settings` and `space` is
    searched, and its value in `settings` is the one that you already have.

    The arguments that are not listed here are those of `train`. Of them, `log_every`, `eval_every`,
    `eval_when`, `checkpoint_every` and `tensorboard` are for the re-test.

    Args:
      space: for each setting, `log:LOW:HIGH`, `uniform:LOW:HIGH`, `int:LOW:HIGH`, `choice:A,B`, or
        a list of choices. By default, the agent's usual traced settings. The env's settings
        cannot be searched, because they change the task.
      method: `random`, `sobol`, `halving`, `tpe` or `pbt`; an Optuna sampler or study; or a class
        of your own that is made from a `Problem`, and has the `ask` and `tell` of a `Method`.
      trials: how many configurations are tried, each with `seeds` seeds.
      trials_at_once: the most that are asked for, trained and saved together.
      measure: `final` or `area`, as for an `Objective`.
      finalists: how many of the best are trained again.
      retest_seeds: with how many new seeds.
      pbt_rounds: how many stretches `pbt` trains in, with a mutation between each two.
      search_seed: of the method's own randomness.
      storage: the URL of a database for Optuna, which several processes can share.
    """
    given = {name: value for name, value in locals().items() if name not in _OF_THE_CALL}
    return execute(*prepare(given, out, resume), verbose)


def prepare(
    given: Mapping[str, Any], out: files.PathLike | None, resume: bool
) -> tuple[Setup, Path | None, dict[str, Any] | None]:
    """From some of `search`'s arguments: the search, its directory, and what is stored there."""
    given = {name: value for name, value in given.items() if value is not None}
    defaults = api.defaults(search)
    if resume and out is None:
        raise InputError("To resume, name the search's directory: --out=DIR --resume.")
    path = None if out is None else files.check_folder(out)
    if path:
        outputs.check_idle(path)
        if resume and (path / records.NAME).exists():
            saved = records.read(path)
            with jax_modes.using(saved["jax_modes"], all_threads=True):
                return setups.resumed(path, saved["arguments"], given, defaults), path, saved
        records.check_free(path)
    if missing := ", ".join(f"--{name}" for name in api.REQUIRED if name not in given):
        nothing = f"There is no search in {out} to resume. " if resume else ""
        raise InputError(f"{nothing}Give {missing}. See shoal-search --help.")
    return setups.new(defaults | given), path, None


def of_setup(setup: Setup, path: Path | None, saved: dict[str, Any] | None) -> str:
    """What is about to happen."""
    own, example = setup.described, setup.example
    begun = {one["trial"] for batch in (saved or {}).get("batches", ()) for one in batch["trials"]}
    with jax_modes.using(setup.jax_modes, all_threads=True):
        state = setup.scorer.lay_out(example, example.groups[0]).footprint.state
    at_once = own["trials" if own["method"] == "pbt" else "trials_at_once"]
    lines = {
        "method": f"{own['method']}, {console.counted(own['trials'], 'trial')} x "
        f"{console.counted(own['seeds'], 'seed')}, {at_once:,} trials at once",
        "space": ", ".join(f"{name}={one}" for name, one in setup.problem.space.items()),
        "set": parsing.label(example.choices.fixed),
        "baseline": parsing.label({n: v for n, v in own["settings"].items() if n in own["space"]}),
        "steps": f"at most {own['steps']:,} a run",
        "measure": own["measure"],
        "re-test": f"the best {own['finalists']:,} and your own settings, with "
        f"{own['retest_seeds']:,} new seeds",
        "memory": f"{console.format_size(state)} a run, in a trial drawn from the space",
        "resuming": f"after {console.counted(len(begun), 'trial')}" if saved else "",
        "out": str(path or ""),
    }
    return console.format_listing(f"Searching {own['agent']} on {own['env']}", lines)


def _finish(setup: Setup, journal: Journal, verbose: bool) -> None:
    setup.scorer.say = console.say if verbose else None
    finalists = journal.finalists(exploring.explore(setup, journal, verbose))
    if not (finalists or journal.trials):
        raise InputError("There was no trial left to train: other processes may hold them all.")
    if not finalists:
        raise InputError(
            f"No trial ended with a finite score. See {journal.path / records.TRIALS}."
        )
    if verbose:
        print(f"Training {console.counted(len(finalists), 'finalist')} again", file=sys.stderr)
    if setup.described["method"] == "pbt":
        rows, best = schedules.retest(setup, journal, finalists)
    else:
        rows = retests.of_settings(setup, journal.path, finalists)
        best = rows[0]["trial"]
    journal.write_table(records.FINALISTS, rows)
    journal.finish(rows[0]["trial"], best)


def execute(setup: Setup, out: Path | None, saved: dict[str, Any] | None, verbose: bool) -> Search:
    """Runs whatever is left of a search."""
    with (
        jax_modes.using(setup.jax_modes, all_threads=True),
        outputs.claim(out, setup.described["agent"], setup.described["env"]) as path,
    ):
        if saved is None:
            records.check_free(path)
        elif records.read(path) != saved:
            raise InputError(f"Another process has just searched in {path}. Resume again.")
        if verbose:
            print(of_setup(setup, path, saved), end="\n\n", flush=True)
        journal = Journal(path, setup, saved)
        if saved is None:
            journal.save()
        if not (path / records.BEST).exists():
            try:
                _finish(setup, journal, verbose)
            except BaseException as error:
                is_mistake = isinstance(error, InputError)
                if is_mistake and saved is None:
                    journal.discard_if_unused()
                elif verbose and not is_mistake:
                    print(f"Stopped early. To go on, add --out={path} --resume.", file=sys.stderr)
                raise
        journal.shelf.keep_only(())
        request, best = setup.after(journal.best.settings), journal.best.trial
    own = {name: setup.arguments[name] for name in ("agent", "env", "network", "optimizer")}
    request |= {name: part for name, part in own.items() if part is not None}
    found = Search(path, request["settings"], request, journal.winner, best)
    if verbose:
        print(found, flush=True)
    return found
