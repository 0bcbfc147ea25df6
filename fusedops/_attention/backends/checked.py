"""Checks offsets, lengths and pages before a kernel that would trust them, or silently clip them."""

from __future__ import annotations

import functools
from typing import Any

from ..._runtime import triton_support
from ..._runtime.dispatch import Fallback, Override, Runner, Selection
from ..adapters import Adapter
from ..call import Call
from ..check_sequences import check_plainly
from ..problem import Problem


class CheckSequences(Adapter):
    """On a GPU the check is one Triton kernel, unless `with_triton` is false or Triton does not run there."""

    def __init__(self, problem: Problem, with_triton: bool = True) -> None:
        super().__init__(problem)
        self._with_triton = with_triton
        if problem.packing is not None and problem.sequences:
            self.inner = problem

    def _plan(self, backend: str, *_: Any) -> Runner:
        if backend == "torch":
            return functools.partial(check_plainly, band=self.problem.band, kv_rows=self.problem.kv_len)
        from .triton.helpers import plan_check

        return plan_check(self.problem)

    @functools.cached_property
    def _on_gpu(self) -> Fallback:
        device = self.problem.device
        selection = Selection(
            lambda: f"the check of sequences on {device}",
            ("triton", "torch") if self._with_triton else ("torch",),
            Override(),
            lambda backend: triton_support.objections(backend, device),
        )
        return Fallback(selection, self._plan)

    def inputs(self, call: Call) -> Call:
        assert call.mask.seqs is not None
        if call.q.is_cuda:
            self._on_gpu.run(call.mask.seqs)
        else:
            check_plainly(call.mask.seqs, self.problem.band, self.problem.kv_len)
        return call
