import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shoal.blocks import parallel, schedules
from shoal.blocks.errors import InputError
from shoal.blocks.types import Loop


def multiply(state, clock):
    weight, factor = state
    return (weight * factor, factor), {"weight": weight * factor}


@pytest.mark.parametrize(("runs", "width"), [(1, None), (3, None), (5, 2), (8, 4)])
def test_a_population_of_any_size_keeps_its_runs_apart_and_in_order(runs, width):
    placement = parallel.place(runs, width=width)
    init, step = parallel.population(Loop(lambda *state: state, multiply), placement)
    weights, clocks = np.arange(runs, dtype=np.float32), schedules.Budget(4, 1).clock(np.arange(4))
    states, metrics = placement.merge(step(init(placement.split((weights,)), (2,)), (clocks, 3)))
    assert len(placement.devices) == min(runs, 2)
    np.testing.assert_array_equal(metrics["weight"], np.outer(weights, [2, 4, 8, 0]))
    np.testing.assert_array_equal(states[0], 8 * weights)


def test_what_runs_share_stays_unbatched():
    placement = parallel.place(4, width=2)
    mapped = parallel.over_runs(
        lambda x, go: jax.lax.cond(go, jnp.sin, jnp.cos, x), placement
    ).lower(placement.split(np.zeros(4)), True)
    assert "stablehlo.case" in mapped.as_text()


@pytest.mark.parametrize("leaves", [1, 2, 3])
def test_every_leaf_is_mapped_when_nothing_is_shared(leaves):
    placement = parallel.place(4)
    mapped = parallel.over_runs(lambda run, _: sum(run), placement)
    got = placement.merge(mapped(placement.split([np.arange(4)] * leaves), ()))
    np.testing.assert_array_equal(got, leaves * np.arange(4))


def test_a_leaf_without_the_run_axis_is_refused():
    with pytest.raises(InputError, match="first axis of 3 runs"):
        parallel.place(3).split({"a": np.zeros(3), "b": np.zeros(2)})


@pytest.mark.parametrize("width", [None, 1, 2])
def test_slices_of_any_width_return_each_runs_own_result(width):
    assert parallel.in_slices(jnp.sum, np.arange(6).reshape(3, 2), width).tolist() == [1, 5, 9]


@pytest.mark.parametrize(("platform", "loops"), [("cpu", True), ("tpu", False)])
def test_the_default_width_follows_the_platform_that_is_compiled_for(platform, loops):
    runs = np.arange(6, dtype=np.int32).reshape(3, 2)
    exported = jax.export.export(
        jax.jit(lambda runs: parallel.in_slices(jnp.sum, runs)),
        platforms=[platform],
        disabled_checks=[jax.export.DisabledSafetyCheck.platform()],
    )(runs)
    assert ("stablehlo.while" in exported.mlir_module()) == loops
    assert exported.call(runs).tolist() == [1, 5, 9]
