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
    embedder,
    encode,
    mlp,
    torso_kind,
)
from shoal.blocks.networks.vision import nature, resnet

__all__ = [
    "ACTIVATIONS",
    "Conv",
    "Model",
    "Torso",
    "actor_critic",
    "dense",
    "embedder",
    "encode",
    "ensemble",
    "mlp",
    "model",
    "nature",
    "noisy_dense",
    "noisy_layers",
    "orthogonal",
    "policy_head",
    "q_head",
    "resnet",
    "torso_kind",
    "with_levels",
]
