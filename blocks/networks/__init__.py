"""Network layers, torsos and heads, written in Haiku for one example.

Call them inside `model` or `hk.transform`, and use `jax.vmap` for batches.
"""

from shoal.blocks.networks.asymmetry import asymmetric
from shoal.blocks.networks.convolution import Conv
from shoal.blocks.networks.custom import embedder
from shoal.blocks.networks.encoding import encode
from shoal.blocks.networks.heads import (
    Embedding,
    action_scores,
    policy_head,
    squashed_gaussian_head,
)
from shoal.blocks.networks.initializers import orthogonal
from shoal.blocks.networks.layers import dense
from shoal.blocks.networks.memory import Recurrent, Remember, core, core_of, recurrent
from shoal.blocks.networks.models import Model, ensemble, model
from shoal.blocks.networks.modes import BATCH, dropout, is_training, training, uses_batch_statistics
from shoal.blocks.networks.protocols import (
    DenseSettings,
    LayerNormSettings,
    MemorySettings,
    TorsoSettings,
)
from shoal.blocks.networks.q_heads import (
    dueling_values,
    noisy_dense,
    noisy_layers,
    q_head,
    with_levels,
)
from shoal.blocks.networks.sequence_cores import SequenceCore
from shoal.blocks.networks.sets import item_blocks
from shoal.blocks.networks.stacks import BatchRenorm, project, regularized_mlp, simba, simba_v2
from shoal.blocks.networks.torsos import Torso, actor_critic, mlp
from shoal.blocks.networks.vision import cell_blocks, data_efficient, nature, resnet

__all__ = [
    "BATCH",
    "BatchRenorm",
    "Conv",
    "DenseSettings",
    "Embedding",
    "LayerNormSettings",
    "MemorySettings",
    "Model",
    "Recurrent",
    "Remember",
    "SequenceCore",
    "Torso",
    "TorsoSettings",
    "action_scores",
    "actor_critic",
    "asymmetric",
    "cell_blocks",
    "core",
    "core_of",
    "data_efficient",
    "dense",
    "dropout",
    "dueling_values",
    "embedder",
    "encode",
    "ensemble",
    "is_training",
    "item_blocks",
    "mlp",
    "model",
    "nature",
    "noisy_dense",
    "noisy_layers",
    "orthogonal",
    "policy_head",
    "project",
    "q_head",
    "recurrent",
    "regularized_mlp",
    "resnet",
    "simba",
    "simba_v2",
    "squashed_gaussian_head",
    "training",
    "uses_batch_statistics",
    "with_levels",
]
