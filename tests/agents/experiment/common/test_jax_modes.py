"""What was trained under other JAX modes behaves the same in a process that has the defaults."""

import contextlib

import jax
import numpy as np
import pandas as pd
import pytest
from commands import LINEAR, resume_linear, stop_at, train_linear

from shoal.agents import experiment
from shoal.agents.experiment import InputError
from shoal.agents.experiment.common import jax_modes

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation may take")

MODES = {
    "x64": {"jax_enable_x64": True, "jax_threefry_partitionable": False},
    "rbg": {"jax_default_prng_impl": "rbg", "jax_random_seed_offset": 5},
}
NOISY = {"settings": {"env.noise": 1.0}, "eval_actions": "sampled", "log_every": 4, "devices": 1}


@contextlib.contextmanager
def configured(modes):
    before = {name: jax.config.values[name] for name in modes}
    try:
        for name, value in modes.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


@pytest.mark.slow
@pytest.mark.parametrize("modes", MODES.values(), ids=MODES)
def test_a_run_resumes_evaluates_and_acts_under_its_own_modes(modes):
    defaults, key = jax_modes.current(), jax.random.key(3)
    with configured(modes):
        whole = train_linear(**NOISY, out="whole")
        with pytest.raises(KeyboardInterrupt):
            train_linear(**NOISY, out="stopped", callback=stop_at(4))
        action = np.asarray(whole[0].policy()([1.0], key=key))
        whole[0].policy().save("policy.safetensors")
    assert whole.manifest["jax_modes"] == defaults | modes
    resumed = resume_linear("stopped", devices=1)
    pd.testing.assert_frame_equal(resumed.training, whole.training, check_exact=True)
    for evaluations in (resumed.evaluations, resumed.evaluate(devices=1)):
        np.testing.assert_array_equal(evaluations["return"], whole.evaluations["return"])
    loaded = experiment.load_policy("policy.safetensors", agent=LINEAR["agent"])
    for policy in (resumed[0].policy(), loaded):
        np.testing.assert_array_equal(policy([1.0], key=key), action)
    assert jax_modes.current() == defaults


@pytest.mark.slow
def test_a_search_resumes_under_its_own_modes():
    class Stopping:
        stops = True

        def __init__(self, problem):
            self.left = [experiment.Proposal(n, {"tag": "other"}) for n in range(2)]

        def ask(self, count):
            if Stopping.stops and len(self.left) == 1:
                raise KeyboardInterrupt
            return self.left[:1]

        def tell(self, results):
            self.left.pop(0)

    options = LINEAR | NOISY | {"steps": 4, "eval_episodes": 1, "retest_seeds": 2, "out": "out"}
    options |= {"method": Stopping, "space": {"tag": ["other"]}, "verbose": False, "resume": True}
    with configured(MODES["rbg"]), pytest.raises(KeyboardInterrupt):
        experiment.search(**options)
    Stopping.stops = False
    first, second = experiment.search(**options).trials["score"]
    assert first == second
    assert experiment.load("out/retest").manifest["jax_modes"]["jax_default_prng_impl"] == "rbg"


def test_modes_override_the_callers_context_and_leave_no_trace():
    with jax.enable_x64(True):
        with jax_modes.using({"jax_enable_x64": False}, all_threads=True):
            assert jax.numpy.ones(1).dtype == np.float32
        assert jax.numpy.ones(1).dtype == np.float64
    assert jax.numpy.ones(1).dtype == np.float32


@pytest.mark.parametrize("modes", [{"jax_dump_ir_to": "a"}, {"jax_default_prng_impl": "dice"}])
def test_a_file_cannot_set_other_options_or_wrong_values(modes):
    with pytest.raises(InputError, match=next(iter(modes))), jax_modes.using(modes):
        pass
