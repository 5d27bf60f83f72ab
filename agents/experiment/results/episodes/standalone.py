"""Evaluating a policy from outside a run directory: a file, a random one, or a function."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from shoal.agents.experiment.common import console, files, jax_modes, outputs, parsing, system
from shoal.agents.experiment.config import planning, sweeps, user_code
from shoal.agents.experiment.config.options import accepts, given_options
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.results import policies, policy_specs, reevaluation
from shoal.agents.experiment.results.episodes import trajectories as recording
from shoal.agents.experiment.results.episodes import video as videos
from shoal.agents.experiment.results.runs import EVALUATION_OPTIONS, Runs
from shoal.agents.experiment.runners.evaluators import Snapshot
from shoal.agents.experiment.storage import writer
from shoal.agents.experiment.storage.reader import describe_cuts
from shoal.blocks import distributions, evaluation, spaces, trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import Actor, ActorInput, Agent, Env, EnvSpec, HostEnv, Key, Observation
from shoal.envs import catalog, imports, native

if TYPE_CHECKING:
    import pandas as pd


def _agent(step: Callable[[Key, Observation], Any]) -> Agent:
    """Returns an agent that only acts, and has no params or memory."""

    def act(key: Key, params: Any, memory: Any, inputs: ActorInput) -> Any:
        return memory, step(key, inputs.obs), ()

    nothing: Any = None
    return Agent(nothing, nothing, nothing, Actor(tuple, act), Actor(tuple, act))


def _random(spec: EnvSpec) -> Agent:
    zero = _agent(lambda key, obs: spaces.zeros(spec.action))
    actor = evaluation.with_epsilon(zero.actor, spec, 1.0)
    return zero._replace(actor=actor, eval_actor=actor)


class _HandWritten:
    """Calls a Python function for each action, so it may branch and use NumPy freely.

    What it raises goes to `errors`, since an error cannot pass through a compiled program.
    """

    def __init__(
        self, function: Callable[..., Any], spec: EnvSpec, errors: list[Exception]
    ) -> None:
        self._function, self._spec, self.errors = function, spec, errors
        self._takes = {"action_mask", "rng"} & inspect.signature(function).parameters.keys()

    def _act(self, seed: np.ndarray, obs: Observation) -> np.ndarray:
        features, mask = native.to_env_observation(self._spec, obs)
        rng = np.random.default_rng(seed) if "rng" in self._takes else None
        extras = {name: {"action_mask": mask, "rng": rng}[name] for name in self._takes}
        return native.to_agent_action(self._spec, self._function(features, **extras))

    def _act_in_batch(self, seeds: Any, obs: Observation, actions: Any) -> np.ndarray:
        seeds, obs, actions = jax.tree.map(np.array, (seeds, obs, actions))
        try:
            for i in () if self.errors else np.ndindex(seeds.shape[:-1]):
                actions[i] = self._act(seeds[i], trees.take(obs, i))
        except Exception as error:
            self.errors.append(error)
        return actions

    def __call__(self, key: Key, obs: Observation) -> Any:
        # After an error the episodes run out on legal actions, so that the env raises no other.
        spare = spaces.zeros(self._spec.action)
        if obs.action_mask is not None:
            spare = distributions.uniform_action(key, self._spec, obs.action_mask).astype(
                spare.dtype
            )
        given = jax.random.bits(key, (2,), jnp.uint32), obs, spare
        return jax.pure_callback(self._act_in_batch, spare, *given, vmap_method="broadcast_all")


def _task(
    description: Mapping[str, Any] | None, env: Any, options: RunOptions
) -> tuple[sweeps.SettingsSchema, dict[str, Any]]:
    """Returns the env's schema, and any of its settings that a description has changed."""
    if env is None and description is None:
        raise InputError("Say where to evaluate that policy: give an env, or a run directory.")
    if description:
        user_code.require("This", description, {"env": env})
    env = description["env"] if description and env is None else env
    schema = sweeps.SettingsSchema(None, factory := catalog.factory(env, options.episode_metrics))
    if not (description and factory.name == description["env"]):
        return schema, {}
    known = ((n, files.from_plain(v)) for n, v in description["settings"].items())
    defaults = {name: setting.default for name, setting in schema.settings.items()}
    return schema, {name: value for name, value in known if value != defaults.get(name, value)}


def _actor(policy: Any, env: Env | HostEnv, errors: list[Exception]) -> Agent:
    """Returns the agent that plays a policy in an env."""
    if isinstance(policy, policies.Policy):
        description, spec, _ = policies.unwrap(policy)
        return policy_specs.rebuild(description, *spec.own_code, env).agent
    return (
        _random(env.spec) if policy == "random" else _agent(_HandWritten(policy, env.spec, errors))
    )


def _of_runs(runs: Runs) -> tuple[dict[str, Any], dict[str, Any], Any]:
    """Returns the description of some runs' one task, their options, and any env of the user's."""
    if len(tasks := [*runs.by_task()]) > 1:
        raise InputError(
            f"These runs are of {len(tasks)} tasks, such as {tasks[0]}. Choose runs of one."
        )
    manifest = runs.manifest
    options = {name: manifest.get(name) or None for name in EVALUATION_OPTIONS}
    return manifest | {"settings": runs[0].settings}, options, runs._reader.env


@accepts(EVALUATION_OPTIONS, defaults=False)
def evaluate(
    policy: Any,
    env: Any = None,
    *,
    like: Runs | None = None,
    agent: Any = None,
    settings: Mapping[str, Any] | None = None,
    sweep: Mapping[str, Any] | None = None,
    out: files.PathLike | None = None,
    video: files.PathLike | None = None,
    trajectories: files.PathLike | None = None,
    verbose: bool = False,
    **options: Any,
) -> "pd.DataFrame":
    """Evaluates one policy on the episodes that training and `Runs.evaluate` use.

    Args:
      policy: "random"; a single `Policy`, or the path of its .safetensors file; or your own
        function, also as `import:MODULE.FUNCTION`. That maps the env's observation to its action,
        and keeps no state. It is passed `action_mask`, and a NumPy generator `rng`, if it has
        those arguments.
      env: an env as `train` takes it. By default that of `like`, or else the policy's own.
      like: runs of one task, whose env, env settings and options for evaluation are the defaults.
      agent: your own agent, if the policy's file was trained with one.
      settings: `env.NAME` values.
      sweep: lists of `env.NAME` values, as for `Runs.evaluate`.
      out: a new CSV file to write the table to.
      video: a new file for episode 0, as for `Run.save_video`.
      trajectories: a new .npz file, as for `Runs.evaluate`.
      verbose: whether to print the mean return.
      **options: `train`'s options for evaluation. `eval_episodes=0` only makes the video.

    Returns:
      A row for each episode, with the columns of eval.csv. The run and the step are 0. Each
      swept setting has a column too.
    """
    import pandas as pd

    given, devices = given_options(evaluate, options), system.use_devices()
    if video and sweep:
        raise InputError("A video is of one env. Use --set in place of --sweep.")
    paths = [path for path in (out, video, trajectories) if path]
    targets = (
        video and videos.check_path(video),
        trajectories and recording.check_path(trajectories, sweep),
    )
    label = policy if isinstance(policy, str | os.PathLike) else getattr(policy, "__name__", policy)
    if isinstance(policy, str) and policy.startswith(imports.PREFIX):
        policy = imports.load(policy)
    elif isinstance(policy, str | os.PathLike) and policy != "random":
        policy = policies.load_policy(policy, agent=agent)
    elif not (callable(policy) or policy == "random"):
        raise InputError(f"A policy is random, a Policy, its file or a function, not {policy!r}.")
    trained = policies.unwrap(policy) if isinstance(policy, policies.Policy) else None
    described, stored, own_env = _of_runs(like) if like else (trained and trained[0], {}, None)
    chosen = RunOptions.select({"agent": "", "env": "", "steps": 1} | stored | given)
    modes = described["jax_modes"] if described else jax_modes.current()
    with outputs.write_together(*paths), jax_modes.using(modes, all_threads=True):
        schema, saved = _task(described, own_env if env is None else env, chosen)
        saved = {name: value for name, value in saved.items() if name not in (sweep or ())}
        grid = reevaluation.grid(schema, saved | dict(settings or {}), sweep)
        batches, errors, played = dict[Any, list[Snapshot]](), list[Exception](), []
        for point, row in enumerate(grid.rows):
            made = schema.factory.make(**sweeps.env_settings(grid.fixed | row))
            if trained:
                made = reevaluation.fitted(made, trained[0]["spec"], "The policy")
            snapshot = Snapshot(0, 0, trained[2] if trained else (), made, point)
            batches.setdefault(planning.env_key(made), []).append(snapshot)
        if not chosen.eval_episodes and (out or trajectories or not video):
            raise InputError("eval_episodes = 0 leaves nothing to evaluate.")
        for batch in batches.values():
            actor = _actor(policy, batch[0].env, errors)
            if targets[0]:
                outputs.create(targets[0], videos.render(actor, batch[0], chosen, targets[0]))
            if chosen.eval_episodes:
                played.append(
                    reevaluation.play(actor, len(batch), iter(batch), chosen, devices[:1])
                )
            if targets[1]:
                outputs.create(targets[1], recording.record([(actor, batch[0])], chosen))
        if errors:
            raise errors[0]
        table = pd.concat(played or [pd.DataFrame(columns=writer.EVAL_COLUMNS)])
        table = table.sort_index(kind="stable").join(pd.DataFrame(grid.rows)).reset_index(drop=True)
        if out:
            outputs.create(out, files.table_as_csv(table))
    if verbose and played:
        task = ", ".join(filter(None, (schema.factory.name, parsing.label(grid.fixed))))
        title = (
            f"Evaluated {label} on {task} with {parsing.label(reevaluation.shown_options(chosen))}:"
        )
        shown = (
            reevaluation.means(table, ["run", *grid.varying]).drop(columns="run").to_dict("split")
        )
        print(
            title,
            console.format_table(shown["columns"], shown["data"]),
            *describe_cuts(table),
            sep="\n",
        )
    return table
