"""Which names of tasks mean the same task. The answer never depends on their order.

Letter case makes no difference, and neither does leaving out one of Shoal's suites, as in
`CartPole-v1` for `gymnax:CartPole-v1`. Any other prefix is part of the name.
"""

from collections.abc import Collection, Iterable

from shoal.blocks.errors import InputError
from shoal.envs.catalog import SUITES


def _bare(task: str) -> str:
    suite, _, rest = task.casefold().partition(":")
    return rest if rest and suite in (*SUITES, "import", "python") else task.casefold()


def _same_letters(task: str, known: Iterable[str]) -> list[str]:
    return sorted(name for name in known if name.casefold() == task.casefold())


def _with_suite(task: str, known: Iterable[str]) -> list[str]:
    return sorted(name for name in known if name.casefold() != _bare(name) == task.casefold())


def _only(task: str, candidates: list[str]) -> str | None:
    if len(candidates) > 1:
        raise InputError(
            f"The task {task!r} could be {' or '.join(map(repr, candidates))}. Spell it as the "
            "one that it is."
        )
    return next(iter(candidates), None)


def unify(own: Collection[str], outside: Collection[str]) -> dict[str, str]:
    """One spelling for each outside task: that of the user's own runs, if they have the task."""
    spelt = {
        task: task
        if task in own
        else _only(task, _same_letters(task, own)) or _same_letters(task, outside)[0]
        for task in outside
    }
    known = {*own, *spelt.values()}
    return {task: _only(task, _with_suite(name, known)) or name for task, name in spelt.items()}


def find(task: str, known: Collection[str]) -> str | None:
    """The name that a reference has for a task, if any."""
    if task in known:
        return task
    near = _same_letters(task, known) or _same_letters(_bare(task), known)
    return _only(task, near or _with_suite(task, known))
