"""Fine-tunes each seed of an experiment on a longer pole, and tries both on a range of poles."""

from shoal.agents import experiment

common = {"steps": 40_000, "seeds": 2, "eval_episodes": 16, "verbose": False}
parents = experiment.train("ppo", "gymnax:CartPole-v1", **common)
longer = {"env.length": 3.0}
tuned = experiment.train(
    "ppo", "gymnax:CartPole-v1", init_from=parents, settings=longer, eval_every=20_000, **common
)

for name, runs in {"parents": parents, "fine-tuned": tuned}.items():
    episodes = runs.evaluate(sweep={"env.length": [0.5, 1.5, 3.0]})
    print(name, episodes.groupby("env.length")["return"].mean().round().to_dict())

before = parents.evaluate(settings=longer)["return"].to_numpy()
first = tuned.evaluations.query("step == 0")["return"].to_numpy()
print(f"The share of first evaluation episodes that are the parent's: {(first == before).mean()}")
