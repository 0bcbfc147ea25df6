"""Both passes of attention over lists, a chunk of queries at a time, from the few products that a backend provides."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..._runtime.torch_private import ignoring_autocast
from ..adapters import ApplySinks, adapted_backward, adapted_forward
from ..call import Backward, Call, Forward, Grads, Kernel, Outputs, Saved
from ..plans.capabilities import Backend, Capabilities
from ..problem import Problem
from .rows import NO_ROW, chunks, listed_rows


class KeySums(NamedTuple):
    """The gradients of the keys and the values so far, which are contiguous."""

    dk: Tensor
    dv: Tensor | None
    """Values that are the first channels of the keys add to those."""


class Products(Protocol):
    """Products with the keys that `rows` names, which `listed_rows` makes. `NO_ROW` reads and writes nothing.

    Vectors are `[entries, queries, heads, size]`, weights `[entries, queries, heads, listed keys]`, and keys
    `[entries, rows, key heads, size]`. Sums are in float32, or in float64 for such inputs.
    """

    def copied(self, keys: Tensor) -> int:
        """Returns how many elements the products copy for each listed key."""

    def scores(self, vectors: Tensor, keys: Tensor, rows: Tensor) -> Tensor:
        """Returns each vector's product with each of its keys."""

    def row_products(self, a: Tensor, b: Tensor) -> Tensor:
        """Returns each vector's product with its counterpart."""

    def add_gradients(
        self, into: KeySums, call: Call, d_out: Tensor, lse: Tensor, deltas: Tensor, rows: Tensor, scale: float
    ) -> Tensor:
        """Also returns the gradient of the scaled scores. `lse` and `deltas` have the heads last."""

    def sum_keys(self, into: Tensor, weights: Tensor, keys: Tensor, rows: Tensor, scale: float = 1.0) -> None:
        """Writes the scaled, weighted sums of the keys to a contiguous tensor."""

    def add_to_keys(self, into: Tensor, rows: Tensor, weights: Tensor, vectors: Tensor) -> None:
        """Adds to each listed row of a contiguous tensor the sum over its heads of a weight times a vector."""


def for_each_head(x: Tensor, heads: int) -> Tensor:
    """Makes something of each list broadcast to the weights."""
    return x if x.shape[2] == 1 else x.repeat_interleave(heads // x.shape[2], 2)


def _elements_per_query(products: Products, problem: Problem, call: Call) -> int:
    assert problem.lists is not None
    return problem.lists.keys * max(problem.heads, products.copied(call.k), products.copied(call.v))


def _plan_forward(get_products: Callable[[], Products], problem: Problem) -> Kernel[Forward]:
    products = get_products()

    @ignoring_autocast()
    def run(call: Call) -> Outputs:
        q, k, v = call.operands
        out = q.new_empty(*q.shape[:3], problem.value_dim)
        lse = q.new_empty(q.shape[:3], dtype=problem.lse_dtype)
        for chunk in chunks(q, _elements_per_query(products, problem, call)):
            rows = listed_rows(call.mask, chunk, problem.kv_len)
            scores = products.scores(q[chunk], k[chunk[0]], rows).mul_(problem.scale)
            scores.masked_fill_(for_each_head(rows == NO_ROW, problem.heads), -torch.inf)
            top = scores.amax(3, keepdim=True)
            is_empty = top == -torch.inf
            weights = scores.sub_(top.masked_fill(is_empty, 0)).exp_()
            total = weights.sum(3, keepdim=True).masked_fill_(is_empty, 1)
            sums = weights.new_empty(out[chunk].shape)
            products.sum_keys(sums, weights, v[chunk[0]], rows)
            torch.div(sums, total, out=out[chunk])
            lse[chunk] = (top + total.log())[..., 0]
        return Outputs(out, lse.transpose(1, 2).contiguous())

    return Kernel(run)


def _plan_backward(get_products: Callable[[], Products], problem: Problem) -> Kernel[Backward]:
    products, wide = get_products(), problem.lse_dtype

    @ignoring_autocast()
    def run(saved: Saved) -> Grads:
        q, k, v = saved.call.operands
        dq, dk = q.new_empty(q.shape), k.new_zeros(k.shape, dtype=wide)
        dv = v.new_zeros(v.shape, dtype=v.dtype if problem.values_in_keys else wide)
        for chunk in chunks(q, _elements_per_query(products, problem, saved.call)):
            entries, d_out = chunk[0], saved.d_out[chunk]
            rows = listed_rows(saved.call.mask, chunk, problem.kv_len)
            deltas = products.row_products(d_out, saved.out[chunk])
            if saved.d_lse is not None:
                deltas -= saved.d_lse.transpose(1, 2)[chunk]
            part, lse = Call(q[chunk], k[entries], v[entries]), saved.lse.transpose(1, 2)[chunk]
            sums = KeySums(dk[entries], None if problem.values_in_keys else dv[entries])
            d_scores = products.add_gradients(sums, part, d_out, lse, deltas, rows, problem.scale)
            products.sum_keys(dq[chunk], d_scores, part.k, rows, problem.scale)
        return Grads(dq, dk.to(k.dtype), dv.to(v.dtype))

    return Kernel(run)


def backend(name: str, get_products: Callable[[], Products], forward: Capabilities, backward: Capabilities) -> Backend:
    """Returns a backend's part for lists. Its products are imported at their first use."""
    plan_forward = functools.partial(adapted_forward, (ApplySinks,), functools.partial(_plan_forward, get_products))
    plan_backward = functools.partial(adapted_backward, (ApplySinks,), functools.partial(_plan_backward, get_products))
    return Backend(name, forward, backward, plan_forward, plan_backward)
