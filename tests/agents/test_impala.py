import jax
import jax.numpy as jnp
import numpy as np

from shoal.agents import impala
from shoal.blocks.types import Transition


def test_the_loss_clips_importance_weights_and_bootstraps_from_v_trace_targets():
    log_prob, behavior_log_prob = jnp.log(jnp.array([[0.5, 0.25], [0.25, 0.5]]))
    outputs = impala.Outputs(
        log_prob, entropy=jnp.ones(2), value=jnp.array([1.0, 2]), next_value=jnp.array([2.0, 8])
    )
    steps = Transition((), (), (), jnp.array([1.0, 2]), jnp.ones(2), jnp.zeros(2, bool), (), ())
    hypers = impala.Hypers(discount=0.5, value_cost=0.5, entropy_cost=0.25)
    got = jax.jit(impala.loss)(outputs, steps, behavior_log_prob, hypers)
    # The ratios 2 and 0.5 are clipped to 1 and 0.5. The second target is 2 + 0.5 * (2 + 4 - 2) = 4,
    # and the first is 1 + 0.5 * 4 = 3. Both advantages are 2, and so are both value errors.
    np.testing.assert_allclose(got["loss"], 2 * np.log([2, 4]) + 0.5 * 2 - 0.25, rtol=1e-6)
