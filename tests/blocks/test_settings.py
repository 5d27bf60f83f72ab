import dataclasses
import math

import jax
import pytest

from shoal.blocks import settings
from shoal.blocks.errors import InputError


@dataclasses.dataclass(frozen=True)
class Example:
    discount: float = settings.shared("discount", 0.9)
    max_grad_norm: float = settings.shared("max_grad_norm", 1)
    learning_rate: float = settings.shared("learning_rate", 0.1)
    num_envs: int = settings.shared("num_envs", 1)
    hidden_sizes: tuple = settings.shared("hidden_sizes", (1,))
    activation: str = settings.shared("activation", "relu")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("discount", 1.5, "at least 0 and at most 1"),
        ("discount", math.nan, "out of range"),
        ("max_grad_norm", 0, "above 0"),
        ("learning_rate", math.inf, "out of range"),
        ("learning_rate", 1e39, "out of range"),
        ("num_envs", 1.5, "whole number"),
        ("num_envs", True, "whole number"),
        ("num_envs", 2**31, "out of range"),
        ("hidden_sizes", (64, 0), "at least 1"),
        ("activation", "rleu", "Did you mean 'relu'"),
    ],
)
def test_a_bad_value_is_rejected_by_name(name, value, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        settings.check(Example(**{name: value}))


def test_bounds_are_inclusive_and_a_float_may_be_written_as_an_integer():
    settings.check(Example(discount=1, max_grad_norm=math.inf, learning_rate=0))
    assert settings.describe(Example)["max_grad_norm"].kind is float


def test_hypers_are_traced_and_keyword_only():
    @settings.hypers
    class Hypers:
        rate: float = 2.0

    assert jax.grad(lambda hypers: hypers.rate**2)(Hypers()) == Hypers(rate=4.0)
    with pytest.raises(TypeError, match="positional"):
        Hypers(4.0)


def test_postponed_annotations_are_resolved_even_beside_one_that_cannot_be():
    fields = [("rate", "float", 1), ("count", "int", 1), ("other", "NotImportedAtRunTime", 1)]
    described = settings.describe(dataclasses.make_dataclass("Config", fields))
    assert [setting.kind for setting in described.values()] == [float, int, int]


def test_a_condition_names_the_settings_that_it_reads():
    assert settings.when("head", "mean", "quantile").names == ("head",)
    assert settings.describe(settings.TorsoConfig)["num_heads"].only.names == ("network",)
