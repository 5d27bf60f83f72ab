"""Optimisers built from traced hyperparameters.

Build one inside an agent's `step`. Its state then holds no hyperparameter, so a sweep, or a change
in mid-run, needs no help from the agent.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from shoal.blocks import replicas, schedules
from shoal.blocks.types import Array, Clock, Metrics, PyTree, Scalar

__all__ = [
    "OptimizerFn",
    "adam",
    "apply_gradients",
    "clipped",
    "gradient_step",
    "init",
    "scheduled",
]

OptimizerFn: TypeAlias = Callable[[Scalar], optax.GradientTransformation]
"""From a learning rate to an optimiser, as `optax.adam` and `optax.sgd` are."""

# Far too small to change a step. It keeps a meta-gradient finite where a weight's gradient is 0.
_UNDER_THE_ROOT = 1e-36


def adam(learning_rate: Scalar) -> optax.GradientTransformation:
    """Adam with epsilon 1e-5, over all parameters as one vector, which compiles and runs faster."""
    return optax.flatten(optax.adam(learning_rate, eps=1e-5, eps_root=_UNDER_THE_ROOT))


def clipped(
    optimizer: OptimizerFn,
    learning_rate: Scalar,
    max_grad_norm: Scalar,
    axis_name: str | None = None,
) -> optax.GradientTransformation:
    """`optimizer`, fed gradients whose global norm is at most `max_grad_norm`.

    With an `axis_name`, they are first averaged over those replicas. The state is the same.
    """
    # An infinite norm would make a meta-gradient NaN.
    max_grad_norm = jnp.minimum(max_grad_norm, jnp.finfo(jnp.float32).max)
    chain = optax.chain(optax.clip_by_global_norm(max_grad_norm), optimizer(learning_rate))

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        return chain.update(replicas.mean(grads, axis_name), state, params)

    return optax.GradientTransformation(chain.init, update)


def scheduled(
    optimizer: OptimizerFn, config: Any, hypers: Any, clock: Clock, axis_name: str | None = None
) -> optax.GradientTransformation:
    """`clipped` by an agent's `learning_rate`, `learning_rate_schedule` and `max_grad_norm`."""
    rate = schedules.DECAYS[config.learning_rate_schedule](clock.progress, hypers.learning_rate)
    return clipped(optimizer, rate, hypers.max_grad_norm, axis_name)


def init(optimizer: OptimizerFn, hypers: Any, weights: PyTree) -> optax.OptState:
    """The first state of a `scheduled` optimiser."""
    return clipped(optimizer, hypers.learning_rate, hypers.max_grad_norm).init(weights)


def apply_gradients(
    optimizer: optax.GradientTransformation, grads: PyTree, weights: PyTree, opt_state: PyTree
) -> tuple[PyTree, PyTree]:
    """The weights and the optimiser's state after one step."""
    updates, opt_state = optimizer.update(grads, opt_state, weights)
    return optax.apply_updates(weights, updates), opt_state


def gradient_step(
    optimizer: optax.GradientTransformation, loss: Callable[..., tuple[Array, Metrics]]
) -> Callable[..., tuple[PyTree, Metrics]]:
    """One step down `loss(weights, *data)`, which also gives metrics.

    Returns:
      A function ((weights, the optimiser's state), *data) -> (that pair after the step, metrics).
    """

    def update(learner: tuple[PyTree, PyTree], *data: PyTree) -> tuple[PyTree, Metrics]:
        weights, opt_state = learner
        grads, metrics = jax.grad(loss, has_aux=True)(weights, *data)
        return apply_gradients(optimizer, grads, weights, opt_state), metrics

    return update
