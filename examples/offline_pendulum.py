"""Records a dataset of bad and good Pendulum episodes, and compares the offline agents on it."""

from pathlib import Path

from shoal.agents import experiment

ENV, DATASET = "gymnax:Pendulum-v1", Path("pendulum.npz")

# Every snapshot of one run, from the untrained policy to a good one, acts as it did in training.
if not DATASET.exists():
    teacher = experiment.train(
        "sac",
        ENV,
        preset="none",
        steps=8_000,
        eval_every=1_000,
        eval_episodes=0,
        first_seed=100,
        verbose=False,
    )
    teacher.evaluate(
        step="all", eval_actions="sampled", eval_episodes=16, eval_seed=100, trajectories=DATASET
    )

runs = [
    experiment.train(agent, ENV, dataset=DATASET, steps=10_000, seeds=8, verbose=False)
    for agent in ("bc", "td3_bc", "iql", "rebrac")
]
report = experiment.report(runs)
print(report)
iqm = report.summary.query("metric == 'iqm'").set_index("algorithm")
margin = iqm["low"][["iql", "rebrac"]].min() - iqm["high"]["bc"]
print(f"The intervals of iql and rebrac are above that of bc by at least {margin:.0f}")
