"""Haiku torsos and heads for one example. Call them inside `model` or `hk.transform`, and vmap."""

from shoal.blocks.networks.convolution import Conv
from shoal.blocks.networks.encoding import encode
from shoal.blocks.networks.heads import Embedding, action_scores, dense, policy_head
from shoal.blocks.networks.initializers import orthogonal
from shoal.blocks.networks.memory import Recurrent, Remember, core, recurrent
from shoal.blocks.networks.models import Model, ensemble, model
from shoal.blocks.networks.own import embedder
from shoal.blocks.networks.q_heads import noisy_dense, noisy_layers, q_head, with_levels
from shoal.blocks.networks.sets import item_blocks
from shoal.blocks.networks.torsos import Torso, actor_critic, mlp
from shoal.blocks.networks.vision import cell_blocks, nature, resnet

__all__ = [
    "Conv",
    "Embedding",
    "Model",
    "Recurrent",
    "Remember",
    "Torso",
    "action_scores",
    "actor_critic",
    "cell_blocks",
    "core",
    "dense",
    "embedder",
    "encode",
    "ensemble",
    "item_blocks",
    "mlp",
    "model",
    "nature",
    "noisy_dense",
    "noisy_layers",
    "orthogonal",
    "policy_head",
    "q_head",
    "recurrent",
    "resnet",
    "with_levels",
]
