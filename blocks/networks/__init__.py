"""Haiku torsos and heads for one example. Call them inside `hk.transform`, and vmap the result."""

from shoal.blocks.networks.convolution import Conv
from shoal.blocks.networks.heads import dense, policy_head
from shoal.blocks.networks.initializers import orthogonal
from shoal.blocks.networks.torsos import ACTIVATIONS, Torso, actor_critic, convolves, encode, mlp

__all__ = [
    "ACTIVATIONS",
    "Conv",
    "Torso",
    "actor_critic",
    "convolves",
    "dense",
    "encode",
    "mlp",
    "orthogonal",
    "policy_head",
]
