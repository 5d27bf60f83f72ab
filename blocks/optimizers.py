"""Optimisers that are built from traced hyperparameters.

Build the optimiser inside an agent's `step`. Its state then holds no hyperparameter, so sweeping
one, or changing it during a run, needs no help from the agent.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import optax

from shoal.blocks import platforms, replicas, schedules
from shoal.blocks.networks import modes, stacks
from shoal.blocks.types import Array, Clock, Metrics, PyTree, Scalar

__all__ = [
    "OptimizerFn",
    "OptimizerHypers",
    "OptimizerSettings",
    "ScheduleSettings",
    "Trainable",
    "adam",
    "adamw",
    "apply_gradients",
    "clipped",
    "configured",
    "gradient_norm",
    "gradient_step",
    "init",
    "learning_rate",
    "scheduled",
]

OptimizerFn: TypeAlias = Callable[[Scalar], optax.GradientTransformation]
"""A function from a learning rate to an optimiser, such as `optax.adam` or `optax.sgd`."""

# Far too small to change a step. It keeps a meta-gradient finite where a weight's gradient is 0.
_EPS_ROOT = 1e-36


class Trainable(NamedTuple):
    """A network's weights and its optimiser's state, as `gradient_step` takes them."""

    weights: PyTree
    opt_state: optax.OptState


class ScheduleSettings(Protocol):
    """What `scheduled` reads from an agent's `Config`."""

    @property
    def learning_rate_schedule(self) -> str: ...


class OptimizerSettings(Protocol):
    """What `configured` reads from an agent's `Config`."""

    @property
    def optimizer_name(self) -> str: ...
    @property
    def optimizer_epsilon(self) -> float: ...


class OptimizerHypers(Protocol):
    """What `scheduled` and `init` read from an agent's `Hypers`."""

    @property
    def learning_rate(self) -> Scalar: ...
    @property
    def max_grad_norm(self) -> Scalar: ...


def adam(learning_rate: Scalar) -> optax.GradientTransformation:
    """Creates Adam with epsilon 1e-5, the default optimiser of every built-in agent.

    It treats all parameters as one flat vector, which compiles and runs faster. See "Adam: A Method
    for Stochastic Optimization" (Kingma and Ba, 2015).

    Args:
      learning_rate: the learning rate; may be traced.

    Returns:
      The optimiser.
    """
    return optax.flatten(optax.adam(learning_rate, eps=1e-5, eps_root=_EPS_ROOT))


def adamw(b1: float, weight_decay: float) -> OptimizerFn:
    """Creates `adam` with another first moment's decay, and with decoupled weight decay.

    See "Decoupled Weight Decay Regularization" (Loshchilov and Hutter, 2019).

    Args:
      b1: the decay of the first moment.
      weight_decay: each step takes this times the learning rate off every weight. Scalars, such as
        a temperature, do not decay.

    Returns:
      A function from the learning rate to the optimiser. For 0.9 and 0 it is `adam` itself.
    """
    if (b1, weight_decay) == (0.9, 0):
        return adam
    return lambda learning_rate: optax.chain(
        optax.flatten(optax.scale_by_adam(b1, eps=1e-5, eps_root=_EPS_ROOT)),
        optax.add_decayed_weights(
            weight_decay, lambda tree: jax.tree.map(lambda x: x.ndim > 0, tree)
        ),
        optax.scale_by_learning_rate(learning_rate),
    )


def configured(optimizer: OptimizerFn, config: OptimizerSettings) -> OptimizerFn:
    """Chooses between a user's optimiser and the one that an agent's settings describe.

    Args:
      optimizer: what was passed to the agent's `make`. Anything but `adam` is returned as it is.
      config: names Adam, or DQN's centred RMSProp with a decay of 0.95, and gives its epsilon.

    Returns:
      A function from the learning rate to an optimiser.
    """
    if optimizer is not adam:
        return optimizer
    epsilon = config.optimizer_epsilon
    if config.optimizer_name == "rmsprop":
        return lambda rate: optax.flatten(optax.rmsprop(rate, 0.95, epsilon, centered=True))
    return lambda rate: optax.flatten(optax.adam(rate, eps=epsilon, eps_root=_EPS_ROOT))


class _Clipped(optax.GradientTransformation):
    """An optimiser that first averages gradients over replicas, which their norm must do too."""

    axis_name: str | None


def clipped(
    optimizer: OptimizerFn,
    learning_rate: Scalar,
    max_grad_norm: Scalar,
    axis_name: str | None = None,
) -> optax.GradientTransformation:
    """Chains gradient clipping by global norm with an optimiser.

    Args:
      optimizer: a function from the learning rate to an optimiser.
      learning_rate: the learning rate; may be traced.
      max_grad_norm: the largest global norm, or inf for no clipping; may be traced.
      axis_name: the axis of the devices that the run's data is split over, or None.
        Gradients are averaged over it before they are clipped.

    Returns:
      The chained optimiser. Its state does not depend on `axis_name`.

    Examples:
      >>> sgd = clipped(optax.sgd, learning_rate=1.0, max_grad_norm=4.0)
      >>> weights, grads = jnp.array([10.0, 10.0]), jnp.array([0.0, 8.0])
      >>> apply_gradients(sgd, grads, weights, sgd.init(weights))[0].tolist()
      [10.0, 6.0]
    """
    # An infinite norm would make a meta-gradient NaN.
    max_grad_norm = jnp.minimum(max_grad_norm, jnp.finfo(jnp.float32).max)
    clip = optax.clip_by_global_norm(max_grad_norm)
    # The norm of one flat vector takes one kernel, where that of a pytree takes one for each leaf.
    clip = optax.flatten(clip) if platforms.is_accelerator() else clip
    chain = optax.chain(clip, optimizer(learning_rate))

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        return chain.update(replicas.mean(grads, axis_name), state, params)

    result = _Clipped(chain.init, update)
    result.axis_name = axis_name
    return result


def gradient_norm(optimizer: optax.GradientTransformation, grads: PyTree) -> Array:
    """Computes the global norm that a `clipped` optimiser compares with `max_grad_norm`.

    Args:
      optimizer: the optimiser. If it averages gradients over replicas, this is that mean's norm.
      grads: the gradients.

    Returns:
      The norm before any clipping, a scalar.
    """
    grads = replicas.mean(grads, optimizer.axis_name if isinstance(optimizer, _Clipped) else None)
    # These are the clipping's own operations, so the compiler does them once.
    if platforms.is_accelerator():
        grads = jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(grads)])
    return optax.tree.norm(grads)


def learning_rate(config: ScheduleSettings, hypers: OptimizerHypers, clock: Clock) -> Array:
    """Computes the decayed learning rate of one iteration.

    Args:
      config: names the learning rate's schedule.
      hypers: the initial learning rate.
      clock: the progress of training.

    Returns:
      The learning rate, a scalar.
    """
    return schedules.DECAYS[config.learning_rate_schedule](clock.progress, hypers.learning_rate)


def scheduled(
    optimizer: OptimizerFn,
    config: ScheduleSettings,
    hypers: OptimizerHypers,
    clock: Clock,
    axis_name: str | None = None,
) -> optax.GradientTransformation:
    """Creates the `clipped` optimiser of one iteration, with its decayed learning rate.

    Args:
      optimizer: a function from the learning rate to an optimiser.
      config: names the learning rate's schedule.
      hypers: the initial learning rate and the largest gradient norm.
      clock: the progress of training.
      axis_name: the axis of the devices that the run's data is split over, or None.

    Returns:
      The optimiser.
    """
    return clipped(optimizer, learning_rate(config, hypers, clock), hypers.max_grad_norm, axis_name)


def init(optimizer: OptimizerFn, hypers: OptimizerHypers, weights: PyTree) -> optax.OptState:
    """Initialises the state of a `scheduled` optimiser.

    Args:
      optimizer: a function from the learning rate to an optimiser.
      hypers: the initial learning rate and the largest gradient norm.
      weights: the parameters to optimise.

    Returns:
      The optimiser's initial state.
    """
    return clipped(optimizer, hypers.learning_rate, hypers.max_grad_norm).init(weights)


def apply_gradients(
    optimizer: optax.GradientTransformation, grads: PyTree, weights: PyTree, opt_state: PyTree
) -> tuple[PyTree, PyTree]:
    """Takes one optimiser step with the given gradients.

    Args:
      optimizer: the optimiser.
      grads: the gradients, with the structure of `weights`.
      weights: the parameters.
      opt_state: the optimiser's state.

    Returns:
      The new weights, after `networks.project` and with a network's state unchanged; and the
      optimiser's new state.
    """
    updates, opt_state = optimizer.update(grads, opt_state, weights)
    stepped = stacks.project(optax.apply_updates(weights, updates))
    return modes.keep_state(stepped, weights), opt_state


def gradient_step(
    optimizer: optax.GradientTransformation,
    loss: Callable[..., tuple[Array, Metrics]],
    *,
    with_norm: bool = False,
) -> Callable[..., tuple[PyTree, Metrics]]:
    """Turns a loss into a function that takes one step of gradient descent on it.

    Args:
      optimizer: the optimiser.
      loss: a function (weights, *data) -> (scalar loss, metrics).
      with_norm: whether to add the `gradient_norm` to the metrics, as `grad_norm`.

    Returns:
      A function ((weights, opt_state), *data) -> ((new weights, new opt_state), metrics).
    """

    def update(learner: tuple[PyTree, PyTree], *data: PyTree) -> tuple[PyTree, Metrics]:
        weights, opt_state = learner
        grads, metrics = jax.grad(loss, has_aux=True)(weights, *data)
        if with_norm:
            metrics = metrics | {"grad_norm": gradient_norm(optimizer, grads)}
        return apply_gradients(optimizer, grads, weights, opt_state), metrics

    return update
