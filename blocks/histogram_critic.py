"""A critic that classifies returns into bins, and predicts its own next embedding.

See "Stop Regressing: Training Value Functions via Classification for Scalable Deep RL" (Farebrother
et al., 2024), and "Relative Entropy Pathwise Policy Optimization" (Voelcker et al., 2025).
"""

from typing import NamedTuple

import jax

from shoal.blocks import losses, networks, targets
from shoal.blocks.critics import Network
from shoal.blocks.types import Array, EnvSpec, Metrics, Observation

__all__ = ["Outputs", "loss", "model"]


class Outputs(NamedTuple):
    """What the critic makes of one observation and action.

    Attributes:
      logits: the distribution of the return over the bins, [N].
      embedding: the torso's output, [D].
      predicted: its guess at the embedding of the next observation and action, [D].
    """

    logits: Array
    embedding: Array
    predicted: Array

    def value(self, support: Array) -> Array:
        """Computes the mean return.

        Args:
          support: the bins' centres, [N].

        Returns:
          A scalar.
        """
        return jax.nn.softmax(self.logits) @ support


def model(
    spec: EnvSpec,
    embed: Network,
    num_bins: int,
    activation: str = "swish",
    layer_norm: bool = True,
    precision: str = "float32",
) -> networks.Model:
    """Creates the critic.

    Args:
      spec: the env's spec.
      embed: the torso.
      num_bins: N.
      activation: that of the one hidden layer from an embedding to the next.
      layer_norm: whether that layer is normalised.
      precision: that of the matrix products, as for `networks.model`.

    Returns:
      A network from one observation and an action in [-1, 1] to `Outputs`.
    """

    def heads(obs: Observation, action: Array) -> Outputs:
        x = embed(obs, action)
        hidden = networks.mlp(x, x.shape, activation, layer_norm)
        logits = networks.dense(x, num_bins, 0.1, "value")
        return Outputs(logits, x, networks.dense(hidden, x.size, 1.0, "next"))

    return networks.model(spec, heads, precision, critic=True)


def loss(
    outputs: Outputs, target: Array, embedding_t: Array, continues: Array, support: Array
) -> Metrics:
    """Computes the critic's two losses on one transition.

    Args:
      outputs: the critic's, for the action taken.
      target: the return to learn, which is spread over the bins as HL-Gauss.
      embedding_t: the embedding of the next observation and action, [D].
      continues: 0 if the episode terminated, so that nothing follows, and else 1.
      support: the bins' centres, [N].

    Returns:
      The histogram's KL as `critic_loss`, the mean squared error as `embedding_loss`, and `value`.
    """
    error = 2 * losses.squared_error(outputs.predicted, embedding_t).mean()
    return {
        "critic_loss": losses.categorical_kl(outputs.logits, targets.hl_gauss(target, support)),
        "embedding_loss": continues * error,
        "value": outputs.value(support),
    }
