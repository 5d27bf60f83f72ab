"""How often reports' 95% intervals hold the true value, in simulated experiments.

Prints a Markdown table for each statistic. A cell has the percentage for expanded intervals, and
in brackets for percentile ones, among the experiments that got an interval.
"""

from collections.abc import Callable

import numpy as np

from shoal.agents.experiment.reporting import statistics

EXPERIMENTS, RESAMPLES, POPULATION = 1000, 300, 40_000
SIZES = ((1, 3), (1, 5), (1, 10), (5, 3), (26, 5))
NAMES = (*statistics.METRICS, "profile", "improvement", "difference", "difference, same seeds")

Sampler = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
SCORES: dict[str, Sampler] = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "log-normal": lambda rng, shape: rng.lognormal(0, 0.75, shape),
    "3 runs in 10 fail": lambda rng, shape: rng.normal(3.0 * (rng.random(shape) < 0.7), 0.3),
}


def coverage(sampler: Sampler, tasks: int, runs: int, expand: bool) -> list[float]:
    """Returns, for each of `NAMES`, the share of intervals that hold its true value."""
    rng = np.random.default_rng(0)
    offsets, scales = rng.uniform(-1, 0.5, tasks), rng.uniform(0.2, 1, tasks)

    def sample(*shape: int) -> list[np.ndarray]:
        """Samples an algorithm's tasks, and then those of a weaker one."""
        shifts = [(lag, *task) for lag in (0, 0.7) for task in zip(offsets, scales, strict=True)]
        return [offset + scale * (sampler(rng, shape) - lag) for lag, offset, scale in shifts]

    population, scores = sample(POPULATION), sample(EXPERIMENTS, runs)
    median = np.median(population[:tasks], keepdims=True)[0]
    shares = []
    for statistic, count, trials in (
        (statistics.aggregates, tasks, 0),
        (lambda x: statistics.profile(x, median), tasks, tasks * runs),
        (lambda x: statistics.improvement(x)[None], 2 * tasks, tasks * runs),
    ):
        truth = statistic(population[:count])[:, None]
        _, low, high = statistics.interval(statistic, scores[:count], RESAMPLES, 0, expand, trials)
        shares += [*((low <= truth) & (truth <= high)).sum(1) / np.isfinite(low).sum(1)]
    truth = statistics.iqm(population[:tasks]) - statistics.iqm(population[tasks:])
    # An ablation's run often goes as the run with its seed does. Here three in four do.
    alike = [
        np.where(rng.random(x.shape) < 0.75, x - 0.7 * scale, y)
        for x, y, scale in zip(scores[:tasks], scores[tasks:], scales, strict=True)
    ]
    for others in (scores[tasks:], alike):
        pairs = [np.stack(pair) for pair in zip(scores[:tasks], others, strict=True)]
        _, low, high = statistics.interval(statistics.difference, pairs, RESAMPLES, 0, expand)
        shares.append(((low <= truth) & (truth <= high)).sum() / np.isfinite(low).sum())
    return shares


if __name__ == "__main__":
    shares = {
        (name, size): [coverage(sampler, *size, expand) for expand in (True, False)]
        for name, sampler in SCORES.items()
        for size in SIZES
    }
    for i, title in enumerate(NAMES):
        print(f"\n{title}\n\n| Tasks | Runs of each | {' | '.join(SCORES)} |")
        print("|--:" * (2 + len(SCORES)) + "|")
        for size in SIZES:
            pairs = (shares[name, size] for name in SCORES)
            cells = [f"{wide[i]:.0%} ({plain[i]:.0%})" for wide, plain in pairs]
            print(f"| {size[0]} | {size[1]} | {' | '.join(cells)} |")
