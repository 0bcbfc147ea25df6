"""Lists of keys, and the dense masks that they stand for."""

import torch


def drawn(*shape, below, device, dtype=torch.int32):
    """Lists with repeats and empty places, of which the second is empty."""
    indices = (torch.rand(shape, device=device) * below).to(dtype)
    indices[torch.rand(shape, device=device) < 0.2] = -1
    indices[:, 1:2] = -1
    return indices


def as_mask(indices, keys, heads, block_size=1):
    indices = indices if indices.ndim == 4 else indices[:, :, None]
    named = (indices[..., None] == torch.arange(keys, device=indices.device) // block_size).any(3)
    return named.transpose(1, 2).repeat_interleave(heads // indices.shape[2], 1)
