"""`search`: from options to a finished search."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shoal.agents.experiment.common import console, files, jax_modes, outputs, parsing
from shoal.agents.experiment.common.console import counted
from shoal.agents.experiment.config import user_code
from shoal.agents.experiment.config.callbacks import Callback
from shoal.agents.experiment.config.options import accepts, given_options, missing_flags
from shoal.agents.experiment.config.run_options import LABELS, RunOptions
from shoal.agents.experiment.config.search_options import SearchOptions
from shoal.agents.experiment.runners.distributed import follower, leader
from shoal.agents.experiment.storage import checkpoints
from shoal.agents.experiment.training import api as training
from shoal.agents.experiment.training import outline, trainer
from shoal.agents.experiment.tuning import exploring, records, retests, setups
from shoal.agents.experiment.tuning.methods import optuna_study
from shoal.agents.experiment.tuning.objective import TRIAL_OPTIONS
from shoal.agents.experiment.tuning.outcomes import Search
from shoal.agents.experiment.tuning.records import SearchRecord
from shoal.agents.experiment.tuning.setups import Setup
from shoal.blocks.errors import InputError

_OPTIONS = TRIAL_OPTIONS | SearchOptions.describe()


@accepts(_OPTIONS)
def search(
    agent: Any,
    env: Any,
    *,
    out: files.PathLike | None = None,
    resume: bool = False,
    callback: Callback | None = None,
    verbose: bool = True,
    **options: Any,
) -> Search:
    """Searches for the best settings, and trains the best few again on seeds that none has had.

    The settings that you already have, from the preset and `settings`, are always trained with
    those few, and win unless one of them does better. A name in both `settings` and `space` is
    searched, and its value in `settings` is the one that you already have.

    Args:
      agent: as in `train`.
      env: as in `train`.
      out: the search's directory. By default a new one under `runs/`.
      resume: if `out` holds this search already, resume it. Any option that is passed as None
        then has its stored value. More `trials` extend it.
      callback: gets the trials' `Record`s, as in `train`. It does not get the re-test's.
      verbose: whether to show the plan, the progress and the results.
      **options: `steps`, any `SearchOptions`, and any `RunOptions` except `sweep`, `configs`
        and those that stop runs. `eval_every` and `eval_when` apply only to the re-test.

    Returns:
      What the search found.
    """
    given = given_options(search, options | {"agent": agent, "env": env}, with_defaults=True)
    if "trials" not in options:  # Its default must not extend a stored search.
        del given["trials"]
    code = {name: given[name] for name in user_code.PARTS if name in given}
    if is_follower := follower.is_follower():
        # Its other options change from trial to trial, and are the leader's to choose.
        result = training.serve(
            code | {name: given.get(name) for name in ("actor_devices", "dataset")}
        )
        settings = result["arguments"]["settings"].items()
        result["arguments"]["settings"] = {name: files.from_plain(v) for name, v in settings}
    else:
        with leader.leading() as result:
            result |= _lead(given, out, resume, callback, verbose)
    arguments, path = result["arguments"] | code, result["absolute" if is_follower else "path"]
    found = Search(Path(path), arguments["settings"], arguments, *result["chosen"])
    if verbose and not is_follower:
        print(found, flush=True)
    return found


@accepts(_OPTIONS, defaults=False)
def describe_search(
    *, out: files.PathLike | None = None, resume: bool = False, **options: Any
) -> str:
    """Checks and plans a search, and trains and writes nothing. This is `--dry_run`.

    Args:
      out: as in `search`.
      resume: as in `search`.
      **options: as in `search`.

    Returns:
      The plan as `search` prints it.
    """
    with leader.leading():
        return _format_plan(*prepare(given_options(describe_search, options), out, resume))


def prepare(
    given: Mapping[str, Any], out: files.PathLike | None, resume: bool
) -> tuple[Setup, Path | None, dict[str, Any] | None]:
    """Returns the search for some options, its directory, and what is stored there."""
    if resume and out is None:
        raise InputError("To resume, name the search's directory: --out=DIR --resume.")
    if path := None if out is None else files.check_folder(out):
        outputs.check_idle(path)
        if resume and (path / records.NAME).exists():
            saved = records.read(path)
            with jax_modes.using(saved["jax_modes"], all_threads=True):
                return setups.resumed(path, saved["arguments"], given), path, saved
        records.check_free(path)
    if missing := missing_flags(RunOptions.describe(), given):
        nothing = f"There is no search in {out} to resume. " if resume else ""
        raise InputError(f"{nothing}Give {missing}. See shoal-search --help.")
    return setups.new(given), path, None


def _format_plan(setup: Setup, path: Path | None, saved: dict[str, Any] | None) -> str:
    options, method, space = setup.options, setup.arguments["method"], setup.problem.space
    begun = {t["trial"] for batch in (saved or {}).get("batches", ()) for t in batch["trials"]}
    with jax_modes.using(setup.jax_modes, all_threads=True):
        layout = setup.trainer.lay_out(setup.example)
    at_once = options.trials if method == "pbt" else options.trials_at_once
    checks = optuna_study.num_checks(options.method, options.pruner, options.pruner_checks)
    pruner = "the study's" if options.pruner == "none" else setup.arguments["pruner"]
    lines = {
        "method": f"{method}, {counted(options.trials, 'trial')} x "
        f"{counted(setup.run_options.seeds, 'seed')}, {at_once:,} trials at once",
        "pruner": f"{pruner}, at {counted(checks, 'check')}" if checks else "",
        "space": ", ".join(f"{name}={dimension}" for name, dimension in space.items()),
        "set": parsing.label(setup.example.choices.fixed),
        "baseline": parsing.label(
            {n: v for n, v in setup.arguments["settings"].items() if n in space}
        ),
        "steps": f"at most {setup.problem.steps:,} a run",
        **outline.format_inputs(setup.example, [setup.arguments["inputs"]]),
        "measure": options.measure,
        "re-test": f"the best {options.finalists:,} and your own settings, with "
        f"{options.retest_seeds:,} new seeds",
        "memory": f"{console.format_size(layout.footprint.state)} a run, in a sample of the space",
        "resuming": f"after {counted(len(begun), 'trial')}" if saved else "",
    }
    return outline.format_listing("Searching", lines, layout, path)


def _finish(setup: Setup, record: SearchRecord, callback: Callback | None, resumes: bool) -> None:
    with trainer.listeners(
        setup.example, [*setup.problem.space], record.path, callback, resumes
    ) as listeners:
        finalists = record.finalists(exploring.explore(setup, record, listeners))
    if not (finalists or record.trials):
        raise InputError("There was no trial left to train: other processes may hold them all.")
    if not finalists:
        raise InputError(f"No trial ended with a finite score. See {record.path / records.TRIALS}.")
    if setup.trainer.verbose:
        console.say(f"Training {counted(len(finalists), 'finalist')} again")
    retest = retests.retest_schedules if setup.options.method == "pbt" else retests.retest_settings
    rows, best = retest(setup, record)
    record.write_table(records.FINALISTS, rows)
    record.finish(rows[0]["trial"], best)


def _lead(
    given: Mapping[str, Any], out: Any, resume: bool, callback: Callback | None, verbose: bool
) -> dict[str, Any]:
    """Runs whatever is left of a search, and returns what it found as plain data."""
    setup, out, saved = prepare(given, out, resume)
    trainer.check_listeners(setup.run_options)
    setup.trainer.verbose, names = verbose, setup.example.names.values()
    with (
        jax_modes.using(setup.jax_modes, all_threads=True),
        outputs.lock_directory(out, *names) as path,
    ):
        if saved is None:
            records.check_free(path)
        elif records.read(path) != saved:
            raise InputError(f"Another process has just searched in {path}. Resume again.")
        if verbose:
            print(_format_plan(setup, path, saved), end="\n\n", flush=True)
        needs_saving = not saved or any(saved["arguments"][n] != setup.arguments[n] for n in LABELS)
        before = (saved["arguments"] if saved else setup.arguments)["trials"]
        record = SearchRecord(path, setup, saved)
        if is_extended := before < setup.options.trials:
            record.reopen(f"after-{before}-trials")
        if needs_saving or is_extended:
            record.save()
        try:
            if not (path / records.BEST).exists():
                _finish(setup, record, callback, saved is not None)
        except BaseException as error:
            if isinstance(error, InputError) and saved is None:
                record.discard_if_unused()
            elif verbose and not isinstance(error, InputError):
                console.say(f"Stopped early. To resume, add --out={path} --resume.")
            raise
        checkpoints.prune(path, ())
        with contextlib.suppress(OSError):
            (path / checkpoints.FOLDER).rmdir()
        arguments = setup.train_arguments(record.best.settings)
    paths = {"path": str(path), "absolute": str(path.absolute())}
    return paths | {"arguments": arguments, "chosen": [record.winner, record.best.trial]}
