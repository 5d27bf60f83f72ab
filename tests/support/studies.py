"""A study whose every score is known: a weight w earns 16 w times the task's scale."""

from shoal.agents import experiment

WEIGHTS = {"agent": "import:linear_agent", "name": "linear", "space": {"weight": [-1, 2, 3]}}


def task(name, scale, **more):
    return {"env": "import:own_envs.odd", "name": name, "settings": {"scale": scale}} | more


def keys(**changes):
    sizes = {"steps": 16, "seeds": 2, "trials": 3, "tuning_seeds": 2, "eval_episodes": 2}
    return {"agents": [WEIGHTS], "envs": [task("up", 1)], "eval_every": 8} | sizes | changes


def study(out="out", **changes):
    return experiment.study(out=out, verbose=False, **keys(**changes))


def returns(found, agent, name, answer=None):
    return [x for runs in found.runs(agent, name, answer) for x in runs.table["eval_return"]]
