"""Other layouts in which interfaces get q, k and v. A warm call on our own kernels makes no views of them.

Each view costs two microseconds, and under autograd a node in both passes.
"""

from __future__ import annotations

from torch import Tensor

from ..call import Call
from ..functions.records import ScoreShape


class View:
    """`[batch, heads, length, dim]`."""

    def operand(self, x: Tensor) -> Tensor:
        """As the engine takes it, at the same address."""
        return x.transpose(1, 2)

    def gradient(self, grad: Tensor, x: Tensor) -> Tensor:
        """Converts a gradient from the engine's layout to that of `x`."""
        return grad.transpose(1, 2)

    def sizes(self, q: Tensor, k: Tensor) -> ScoreShape:
        """Returns the sizes as a score function counts them. Only this layout comes with functions."""
        batch, heads, q_len, _ = q.shape
        return batch, heads, q_len, k.shape[2]

    def inputs(self, call: Call) -> Call:
        return call.with_operands(self.operand(call.q), self.operand(call.k), self.operand(call.v))


class _EndToEnd(View):
    """`[batch, heads, length, dim]`, as one run of rows. Each entry must start where the one before it ends."""

    def operand(self, x: Tensor) -> Tensor:
        batch, heads, length, dim = x.shape
        return x.transpose(1, 2).view(1, batch * length, heads, dim)

    def gradient(self, grad: Tensor, x: Tensor) -> Tensor:
        batch, heads, length, dim = x.shape
        return grad.reshape(batch, length, heads, dim).transpose(1, 2)


class _Rows(View):
    """`[rows, heads, dim]`."""

    def operand(self, x: Tensor) -> Tensor:
        return x.unsqueeze(0)

    def gradient(self, grad: Tensor, x: Tensor) -> Tensor:
        return grad.squeeze(0)


HEADS_FIRST, END_TO_END, ROWS = View(), _EndToEnd(), _Rows()
