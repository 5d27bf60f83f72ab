"""What every env must do, whatever its suite."""

import chex
import gymnax
import jax
import jax.numpy as jnp
import jumanji
import numpy as np
import pytest
from cases import quick_for
from episodes import quick_jit

from shoal import envs
from shoal.blocks import distributions, spaces
from shoal.blocks.errors import InputError
from shoal.envs import toy

REFUSED = {"gymnax:MNISTBandit-bsuite": "downloads MNIST"}
REGISTERED = [
    *(f"gymnax:{name}" for name in gymnax.registered_envs),
    *(f"jumanji:{name}" for name in sorted(jumanji.registered_environments())),
    *(f"toy:{name}" for name in toy.ids()),
    *(f"playground:{name}" for name in ("CartpoleBalance", "FingerSpin", "PointMass")),
    *(f"xminigrid:MiniGrid-{name}" for name in ("DoorKey-5x5", "FourRooms", "MemoryS8")),
    *(f"navix:Navix-{name}-v0" for name in ("DoorKey-5x5", "KeyCorridorS3R1", "LavaGapS5")),
    *(f"pgx:{name}" for name in ("tic_tac_toe", "kuhn_poker", "backgammon", "go_9x9", "othello")),
    "craftax:Craftax-Classic-Symbolic-v1",
    *(f"import:own_envs.{name}" for name in ("odd", "named", "short_cartpole", "small_snake")),
]
CASES = {name: (name, {}) for name in REGISTERED if name not in REFUSED}
for name, kinds in (("toy:match", toy.ACTION_KINDS[1:]), ("toy:masked", toy.ACTION_KINDS[1:3])):
    CASES |= {f"{name}-{kind}": (name, {"actions": kind}) for kind in kinds}
QUICK = [name for name in CASES if name.startswith(("toy:", "import:"))]
QUICK += [f"gymnax:{name}" for name in ("CartPole-v1", "Pendulum-v1", "Breakout-MinAtar")]
QUICK += [f"jumanji:{name}" for name in ("TSP-v1", "Tetris-v0")]


@pytest.mark.filterwarnings("ignore:Sokoban-v0 plays two toy levels")
@pytest.mark.parametrize(("name", "settings"), quick_for(QUICK, CASES, CASES.get))
def test_an_env_keeps_the_contract(name, settings):
    env = envs.make(name, **settings)
    if hasattr(env.params, "max_steps_in_episode"):
        env = envs.with_params(env, max_steps_in_episode=4)
    spec = env.spec

    def act(key, mask):
        if spaces.is_continuous(spec) and not np.isfinite(spec.action.maximum).all():
            return jax.random.normal(key, spec.action.shape)
        return distributions.uniform_action(key, spec, mask)

    def play(key, params):
        def advance(carry, key):
            state, timestep = carry
            act_key, step_key = jax.random.split(key)
            # A scan refuses a state or a time step whose shapes or dtypes change.
            carry = env.step(step_key, state, act(act_key, timestep.observation.action_mask))
            return carry, carry[1]

        start = env.init(key, params)
        return start[1], jax.lax.scan(advance, start, jax.random.split(key, 6))[1]

    keys = jax.vmap(jax.random.key)(jnp.array([0, 1, 0]))
    first, later = jax.device_get(quick_jit(jax.vmap(play, (0, None)))(keys, env.params))

    assert first.first().all()
    assert not later.first().any()
    for declared, start, rest in zip(
        *map(jax.tree.leaves, (spec.observation, first.observation, later.observation)), strict=True
    ):
        assert (start.shape, rest.shape) == ((3, *declared.shape), (3, 6, *declared.shape))
        assert start.dtype == rest.dtype == declared.dtype
    in_first_episode = np.cumsum(later.last(), axis=1) - later.last() == 0
    assert (later.reward.shape, later.reward.dtype) == ((3, 6), np.float32)
    assert np.isfinite(later.reward[in_first_episode]).all()
    assert set(later.discount[in_first_episode & later.last()]) <= {0, 1}
    assert (later.discount[in_first_episode & ~later.last()] == 1).all()
    if spec.time_limit is not None:
        assert in_first_episode.sum(axis=1).max() <= spec.time_limit
    chex.assert_trees_all_equal(*(jax.tree.map(lambda x, i=i: x[i], later) for i in (0, 2)))


@pytest.mark.parametrize(("name", "reason"), REFUSED.items())
def test_an_env_that_cannot_be_made_says_why(name, reason):
    with pytest.raises(InputError, match=reason):
        envs.make(name)
