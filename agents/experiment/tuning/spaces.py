"""A search space: for each setting, the values that may be tried."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.config import sweeps
from shoal.agents.experiment.config.planning import Plan
from shoal.agents.experiment.config.sweeps import SettingsSchema
from shoal.blocks.errors import InputError, did_you_mean

_FORMS = "log:LOW:HIGH, uniform:LOW:HIGH, int:LOW:HIGH or choice:A,B"
# By default an agent's space is those of these that it has, traces and uses.
_DEFAULTS = {
    "learning_rate": "log:1e-5:1e-2",
    "discount": "uniform:0.95:0.999",
    "gae_lambda": "uniform:0.8:1",
    "clip_epsilon": "uniform:0.1:0.4",
    "entropy_cost": "log:1e-4:0.1",
    "q_lambda": "uniform:0:1",
    "epsilon_fraction": "uniform:0.05:0.5",
    "epsilon_end": "log:0.005:0.2",
    "priority_exponent": "uniform:0.3:0.8",
    "polyak_rate": "log:1e-3:0.05",
    "action_noise": "uniform:0.05:0.5",
    "expectile": "uniform:0.5:0.95",
    "inverse_temperature": "log:0.1:10",
    "bc_alpha": "log:0.5:50",
    "actor_cloning_cost": "log:1e-4:1",
    "critic_cloning_cost": "log:1e-4:0.1",
}


class Dimension(NamedTuple):
    """One setting's values.

    Attributes:
      kind: `log`, `uniform`, `int` or `choice`.
      values: the two ends, both included; or the choices. Ends that are integers give integers.
    """

    kind: str
    values: tuple[Any, ...]

    def at(self, share: float) -> Any:
        """Returns the value at a share, from 0 to 1, of the way along it."""
        if self.kind == "choice":
            return self.values[min(int(share * len(self.values)), len(self.values) - 1)]
        low, high = self.values
        # Each integer gets the interval that rounds to it, so the ends are as likely as the others.
        margin = 0.5 if isinstance(low, int) else 0.0
        start, stop = low - margin, high + margin
        if self.kind == "log":
            value = math.exp(math.log(start) + share * (math.log(stop) - math.log(start)))
        else:
            value = start + share * (stop - start)
        return self.nearest(value)

    def nearest(self, value: float) -> float:
        """Returns the nearest value that is in the range."""
        low, high = self.values
        return min(max(round(value) if isinstance(low, int) else value, low), high)

    def __str__(self) -> str:
        between = "," if self.kind == "choice" else ":"
        return f"{self.kind}:{between.join(map(parsing.text, self.values))}"


Space: TypeAlias = dict[str, Dimension]


def _range(schema: SettingsSchema, name: str, kind: str, ends: list[str]) -> Dimension:
    if len(ends) != 2:
        raise InputError(f"It must have the form {kind}:LOW:HIGH.")
    if schema.settings[name].kind not in (int, float, type(None)):
        raise InputError(f"{name} is not a number, so its space is choice:A,B.")
    low, high = (schema.value(name, end) for end in ends)
    if not all(type(end) in (int, float) and math.isfinite(end) for end in (low, high)):
        raise InputError("Its ends must be finite numbers.")
    if low >= high:
        raise InputError(f"It is {'empty' if low == high else 'reversed'}. LOW must be below HIGH.")
    if kind == "log" and low <= 0:
        raise InputError("A log range must lie above 0. Try uniform.")
    if kind == "int" and (low % 1 or high % 1):
        raise InputError("Its ends must be whole numbers.")
    number = int if kind == "int" or schema.settings[name].kind is int else float
    return Dimension(kind, (number(low), number(high)))


def parse(schema: SettingsSchema, name: str, raw: Any) -> Dimension:
    """Parses a setting's dimension from text, or from a list of choices."""
    schema.check_name(name)
    raw = str(raw) if isinstance(raw, Dimension) else raw
    try:
        if not isinstance(raw, Iterable):
            raise InputError(f"It must be a list of choices, or {_FORMS}.")
        kind, _, rest = raw.partition(":") if isinstance(raw, str) else ("choice", "", raw)
        kind = kind.strip().casefold()
        if kind == "choice":
            choices = sweeps.axis(schema, name, rest or [])
            if len(set(choices)) < len(choices):
                raise InputError("A choice comes twice.")
            return Dimension(kind, tuple(choices))
        if kind not in ("log", "uniform", "int"):
            hint = did_you_mean(kind, ("log", "uniform", "int", "choice"), "")
            raise InputError(f"It must be {_FORMS}. {hint if '?' in hint else ''}".strip())
        return _range(schema, name, kind, str(rest).split(":"))
    except InputError as error:
        raise InputError(f"The space {name}={raw} is refused. {error}") from None


def check_one_task(names: Iterable[str]) -> None:
    """Raises `InputError` for a setting of the env: the easiest task would always win."""
    for name in (name for name in names if name.startswith(sweeps.ENV)):
        raise InputError(
            f"{name} cannot be searched: it changes the task, and returns on different tasks "
            f"cannot be ranked. Search once for each value with --set={name}=VALUE, or compare "
            "values with shoal-train --sweep."
        )


def of_agent(plan: Plan) -> Space:
    """Returns the default dimension of each setting that an agent traces, even if it is unused."""
    traced = vars(plan.configurations[0].hypers)
    return {n: parse(plan.schema, n, text) for n, text in _DEFAULTS.items() if n in traced}


def default(plan: Plan) -> Space:
    """Returns the default space of a plan's one configuration, without what is set."""
    pairs = of_agent(plan).items()
    space = {n: d for n, d in pairs if plan.uses(0, n) and n not in plan.choices.fixed}
    if not space:
        raise InputError(f"There is nothing to search. Give a space: NAME={_FORMS}.")
    return space


def point(space: Space, shares: Iterable[float]) -> dict[str, Any]:
    """Returns the settings at a point of the unit cube."""
    return {name: space[name].at(float(share)) for name, share in zip(space, shares, strict=True)}
