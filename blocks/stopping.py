"""Early stopping, by a threshold on the evaluation return or by patience.

Examples:
  >>> from shoal.blocks import stopping
  >>> returns = {10: 1.0, 20: 5.0, 30: 4.0, 40: 5.0, 50: 9.0}
  >>> stopping.last_step(returns, threshold=4.5), stopping.last_step(returns, patience=2)
  (20, 40)
"""

import math
from collections.abc import Mapping

__all__ = ["last_step"]


def last_step(
    returns: Mapping[int, float], threshold: float | None = None, patience: int | None = None
) -> int | None:
    """Finds where a run stops. It runs on the host, and ignores the untrained policy at step 0.

    Args:
      returns: the run's mean evaluation return at each step.
      threshold: stop at the first return that is at least this.
      patience: stop after this many returns in a row that do not beat the best before them.

    Returns:
      The step of the evaluation that ends the run, or None if none does.
    """
    best, since_best = -math.inf, 0
    for step in sorted(returns.keys() - {0}):
        # A mean that was summed in another order is no improvement.
        beats = returns[step] > best and not math.isclose(returns[step], best, rel_tol=1e-12)
        best, since_best = (returns[step], 0) if beats else (best, since_best + 1)
        if since_best == patience or (threshold is not None and returns[step] >= threshold):
            return step
    return None
