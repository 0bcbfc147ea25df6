"""The autograd entry points as single nodes for Dynamo. Importing this imports Dynamo, which is slow."""

from __future__ import annotations

import torch

from . import _autograd
from ._layers import frozen_product, mlp, pruned_product

prune = torch.compiler.allow_in_graph(_autograd.prune)
mask = torch.compiler.allow_in_graph(_autograd.mask)
linear = torch.compiler.allow_in_graph(pruned_product.linear)
frozen_linear = torch.compiler.allow_in_graph(frozen_product.linear)
mlp_on_weights = torch.compiler.allow_in_graph(mlp.on_weights)
mlp_on_activations = torch.compiler.allow_in_graph(mlp.on_activations)
