"""Buffers that store each frame once sample what plain buffers do."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dm_env import specs

from shoal import envs
from shoal.blocks import replay, spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import EnvSpec, Observation, Transition

KEY, ENVS, STACK = jax.random.key(0), 2, 3


def example(shape):
    features = {"screen": specs.Array(shape, np.uint8), "lives": specs.Array((), np.int32)}
    return spaces.transition(EnvSpec(Observation(features), specs.DiscreteArray(2)))


def one_env(seed, steps, chance_of_end, shape):
    """Transitions of an env that starts episodes in four ways, and whose screen often stays."""
    rng = np.random.default_rng(seed)
    frame_shape = shape[1:] if len(shape) == 4 else (*shape[:2], shape[2] // STACK)

    def frame():
        return rng.integers(1, 256, frame_shape, np.uint8)

    def start(old):
        new = frame()
        padded, repeated = [np.zeros_like(new)] * (STACK - 1) + [new], [new] * STACK
        return [padded, repeated, [*old[1:], new], [frame() for _ in old]][rng.integers(4)]

    def observe(stack, t):
        screen = np.stack(stack) if len(shape) == 4 else np.concatenate(stack, axis=2)
        return Observation({"screen": screen, "lives": np.int32(t)})

    stack, first = start([frame()] * STACK), True
    for t in range(steps):
        following = [*stack[1:], stack[-1] if rng.random() < 0.3 else frame()]
        last, is_restarted = rng.random(2) < (chance_of_end, chance_of_end / 3)
        reward, discount = np.float32(t), np.float32(not last or rng.random() < 0.5)
        obs, next_obs = observe(stack, t), observe(following, t + 1)
        yield Transition(obs, first, np.int32(t % 2), reward, discount, last, next_obs, ())
        first = last or is_restarted
        stack = start(following) if first else following


def stack_trees(trees):
    return jax.tree.map(lambda *xs: np.stack(xs), *trees)


def rollouts(length, count, chance_of_end, shape):
    by_env = [one_env(seed, length * count, chance_of_end, shape) for seed in range(ENVS)]
    steps = [*map(stack_trees, zip(*by_env, strict=True))]
    return [stack_trees(steps[i : i + length]) for i in range(0, len(steps), length)]


def without_placeholders(sample):
    """A window's inner steps past its end may come from rows that were never written."""
    if not isinstance(window := sample.items, replay.Window):
        return sample
    inner = jax.tree.map(lambda x: np.asarray(x)[np.asarray(window.weights) > 0], window.obs)
    return sample._replace(items=window._replace(obs=inner))


def compiled(buffer, *gamma):
    return jax.jit(buffer.add), jax.jit(lambda key, state: buffer.sample(key, state, 64, *gamma))


@pytest.mark.parametrize(
    ("kind", "options", "shape", "length"),
    [
        ("n_step", {"n": 1}, (2, 2, 3), 1),
        ("n_step", {"n": 4, "prioritized": True, "inner_steps": True}, (2, 3, 6), 5),
        ("sequence", {"length": 6, "prioritized": True}, (3, 2, 2, 1), 5),
    ],
)
def test_samples_equal_those_of_a_plain_buffer(kind, options, shape, length):
    make = functools.partial(getattr(replay, kind), example(shape), 40 * ENVS, ENVS, **options)
    buffers, gamma = [make(), make(frame_stack=STACK)], [0.9] * (kind == "n_step")
    states, programs = [b.init() for b in buffers], [compiled(b, *gamma) for b in buffers]
    reprioritize, ends = [jax.jit(b.reprioritize) for b in buffers], 0
    for i, steps in enumerate(rollouts(length, 150 // length, 0.06, shape)):
        samples, ends = [], ends + steps.last.sum()
        for j, (add, sample) in enumerate(programs):
            states[j] = add(states[j], steps)
            samples.append(sample(jax.random.key(i), states[j]))
            states[j] = reprioritize[j](states[j], samples[j].slots, np.arange(64.0) % 5)
        if samples[0].probabilities.any():
            chex.assert_trees_all_equal(*map(without_placeholders, samples))
    assert ends > 10 and samples[0].probabilities.all()


@pytest.mark.parametrize("prioritized", [False, True])
def test_when_frames_run_out_the_oldest_steps_go_and_the_rest_are_exact(prioritized):
    shape = (2, 2, 3)
    buffer = replay.n_step(
        example(shape), 40 * ENVS, ENVS, n=1, prioritized=prioritized, frame_stack=STACK
    )
    (add, sample), state, added = compiled(buffer, 1.0), buffer.init(), rollouts(4, 30, 0.9, shape)
    everything = jax.tree.map(lambda *xs: np.concatenate(xs), *added)
    for i, steps in enumerate(added):
        state = add(state, steps)
        got, kept = jax.device_get(sample(jax.random.key(i), state)), int(state.contents.filled)
        times, columns = got.items.reward.astype(int), got.slots % ENVS
        assert times.min() >= 4 * (i + 1) - kept
        np.testing.assert_allclose(got.probabilities, 1 / (kept * ENVS), rtol=1e-6)
        for name in ("obs", "next_obs"):
            wanted = getattr(everything, name).features["screen"][times, columns]
            np.testing.assert_array_equal(getattr(got.items, name).features["screen"], wanted)
    # There are 40 + 1 + 12 frames, and a step adds from one to four of them.
    assert 53 // 4 <= kept < 30


def test_a_million_steps_of_atari_take_a_frame_each():
    spec = envs.make("envpool:Pong-v5").spec
    buffer = replay.n_step(spaces.transition(spec), 10**6, 4, n=3, frame_stack=spec.frame_stack)
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(buffer.init)))
    assert 1 < size / (10**6 * 84 * 84) < 1.04


@pytest.mark.slow
@pytest.mark.parametrize("game", ["Pong", "Breakout"])
def test_atari_samples_equal_those_of_a_plain_buffer(game):
    """Breakout loses lives, after which EnvPool keeps three frames, and starts new games."""
    env, rng = envs.make(f"envpool:{game}-v5", max_episode_steps=150), np.random.default_rng(0)
    make = functools.partial(replay.n_step, spaces.transition(env.spec), 200 * ENVS, ENVS, n=3)
    buffers = [make(prioritized=True), make(prioritized=True, frame_stack=env.spec.frame_stack)]
    states, adds = [b.init() for b in buffers], [jax.jit(b.add, donate_argnums=0) for b in buffers]
    pool = env.open(np.array([[0, 2], [0, 4]], np.uint32), 1)
    obs, first, ends = pool.obs, np.ones(ENVS, bool), 0
    for _ in range(400):
        action = rng.integers(4, size=ENVS, dtype=np.int32)
        step = pool.step(None, action, None)
        outcome = step.reward, step.discount.astype(np.float32), step.last, step.next_obs
        steps = jax.tree.map(lambda x: x[None], Transition(obs, first, action, *outcome, ()))
        states = [add(state, steps) for add, state in zip(adds, states, strict=True)]
        obs, first, ends = step.obs, step.last, ends + step.last.sum()
    pool.close()
    samples = [b.sample(KEY, s, 512, 0.99) for b, s in zip(buffers, states, strict=True)]
    chex.assert_trees_all_equal(*samples)
    assert ends >= 4 and jnp.unique(samples[0].slots).size > 250


@pytest.mark.parametrize("shape", [(2, 2, 4), (2, 2, 2, 3), (3,)])
def test_observations_that_are_not_such_stacks_are_refused(shape):
    with pytest.raises(InputError, match="frame_stack = 3 needs images"):
        replay.n_step(example(shape), 8, n=1, frame_stack=STACK)


def test_gymnasiums_stacks_are_declared_unless_a_later_wrapper_may_change_them():
    import ale_py
    import gymnasium
    from gymnasium import wrappers

    def make(gray=True):
        gymnasium.register_envs(ale_py)
        game = gymnasium.make("ALE/Pong-v5", frameskip=1)
        return wrappers.FrameStackObservation(
            wrappers.AtariPreprocessing(game, grayscale_obs=gray), 4
        )

    def flipped():
        env = make()
        return wrappers.TransformObservation(env, lambda x: x[::-1], env.observation_space)

    factories = make, lambda: wrappers.TimeLimit(make(False), 9), flipped
    assert [envs.adapt(factory).spec.frame_stack for factory in factories] == [4, 4, 0]
