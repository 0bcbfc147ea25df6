"""The autograd entry points as single nodes for Dynamo. Importing this imports Dynamo, which is slow."""

from __future__ import annotations

import torch

from . import _autograd, _linear_autograd

prune = torch.compiler.allow_in_graph(_autograd.prune)
mask = torch.compiler.allow_in_graph(_autograd.mask)
linear = torch.compiler.allow_in_graph(_linear_autograd.linear)
