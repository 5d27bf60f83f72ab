"""Haiku torsos and heads for one example. Call them inside `model` or `hk.transform`, and vmap."""

from shoal.blocks.networks.convolution import Conv
from shoal.blocks.networks.heads import dense, policy_head
from shoal.blocks.networks.initializers import orthogonal
from shoal.blocks.networks.models import Model, ensemble, model
from shoal.blocks.networks.q_heads import noisy_dense, noisy_layers, q_head, with_levels
from shoal.blocks.networks.torsos import (
    ACTIVATIONS,
    Torso,
    actor_critic,
    convolves,
    embedder,
    encode,
    mlp,
)

__all__ = [
    "ACTIVATIONS",
    "Conv",
    "Model",
    "Torso",
    "actor_critic",
    "convolves",
    "dense",
    "embedder",
    "encode",
    "ensemble",
    "mlp",
    "model",
    "noisy_dense",
    "noisy_layers",
    "orthogonal",
    "policy_head",
    "q_head",
    "with_levels",
]
