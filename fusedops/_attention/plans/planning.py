"""Turns a call into a plan: validated, with backends chosen and kernels ready. Plans hold no tensors.

A `Kind` holds what does not depend on the batch size, the lengths or the strides, and a `Plan` adds those. A plan
takes its kernels from its length bucket if it can, so that a new length costs only its size checks and its arguments.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import current_flash_attention_impl

from ..._runtime.device import describe
from ..._runtime.dispatch import Fallback, Family, KernelUnavailable, Override, Runner, Selection
from ..._runtime.plan_cache import PlanCache, form
from ..._runtime.torch_private import deterministic, increment_versions, tf32_is_allowed
from ..._runtime.tracing import share_storage
from .. import latent, validate
from ..adapters import adapted_backward, adapted_forward
from ..adapters.base import Steps, inner_problem
from ..adapters.layout import Layout, shares_key_heads
from ..adapters.operands import Dequantize, GatherListedPages, JoinKeys, LeaveOutShift, ScaleAroundSharedKeys
from ..backends import BACKENDS, empty
from ..backends.checked import CheckSequences
from ..call import BACKWARD, FORWARD, HALF, Backward, Call, Forward, Grads, Kernel, Options, Outputs, Saved
from ..mask import Band
from ..modifiers import NO_MODIFIERS
from ..problem import Int8, Problem, Scale
from ..strides import Operand
from .buckets import bucket_bounds, bucket_of, has_buckets
from .capabilities import Backend
from .preference import preference
from .views import View

ATTENTION = Family("fmha")
PLANS: PlanCache[Plan] = PlanCache()
_KINDS: PlanCache[Kind] = PlanCache()
_BUCKETS: PlanCache[_Bucket] = PlanCache()
_environment = ATTENTION.environment

_failed_with_dropout: dict[tuple[str, Problem], str] = {}
"""Forward passes that fell back. Their backward must follow, even from another plan, to find the same pattern."""


class Kind:
    """Calls that differ only in their batch size, lengths and strides."""

    def __init__(self, call: Call, options: Options) -> None:
        validate.check_kind(call, options)
        self.options = options
        self.layout = Layout(call, narrow_shared_heads=call.mask.lists is None)
        self.override = ATTENTION.override(options.scoped)
        self._declared: dict[tuple[Hashable, ...], list[str]] = {}
        q, k, v = self.layout.operands(call)
        head_dim = q.shape[3]
        cached = k.dtype == torch.int32
        self._template = Problem(
            device=describe(q.device),
            dtype=q.dtype,
            batch=0,
            q_len=0,
            kv_len=0,
            heads=q.shape[2],
            kv_heads=k.shape[2],
            head_dim=head_dim,
            value_dim=head_dim if cached else v.shape[3],
            operands=(),
            scale=max(head_dim, 1) ** -0.5 if options.scale is None else options.scale,
            dropout=options.p,
            needs_lse=options.needs_lse or options.passes != FORWARD,
            deterministic=options.deterministic or deterministic(),
            traced=options.traced,
            gradient_per_head=self.layout.expanded,
            cache_groups=0 if not cached else 1 if call.quantization else k.shape[3] - head_dim // 8,
            fp8_cache=k.dtype == torch.float8_e4m3fn != q.dtype,
            forced=bool(options.forward_op or self.override.forced),
            allow_tf32=q.dtype == torch.float32 and not options.refuses_tf32 and tf32_is_allowed(),
            dropout_shard=options.dropout_shard,
            heads_first=options.heads_first,
            values_in_keys=options.values_in_keys,
        )

    def problem(self, call: Call) -> Problem:
        validate.check_sizes(call)
        call = call if self.layout.is_canonical else self.layout.inputs(call)
        q, k, v, (band, seqs, lists), modifiers, scales = call
        (batch, q_len, heads, _), kv_len = q.shape, k.shape[1]
        more: dict[str, Any] = {}
        if seqs is None:
            band = band.simplified(q_len, kv_len)
        else:
            band = Band(band.left, band.right) if seqs.packing.same_lengths else band
            table_width = 0 if seqs.page_table is None else seqs.page_table.shape[1]
            more = {"packing": seqs.packing, "sequences": seqs.size, "table_width": table_width}
        if lists is not None:
            more["lists"] = lists.signature
        if modifiers is not NO_MODIFIERS:
            more["modifiers"] = modifiers.signature(heads, self.options.bias_gradient)
        if scales is not None and not self._template.cache_groups:
            of_q = Scale(1, 1, 1) if scales.q is None else Scale(*scales.q.shape)
            more["scales"] = (of_q, *(Scale(*x.shape) for x in scales[1:3] if x is not None))
        if scales is not None and q.dtype == torch.int8:
            asked = self.options.output_dtype
            out_dtype = v.dtype if v.dtype.itemsize > 1 else asked if asked in HALF else torch.bfloat16
            more["int8"] = Int8(out_dtype, fp8_values=v.dtype.itemsize == 1, centred=scales.k_shift is not None)
        if self.options.keys_apart:
            more["latent"] = latent.APART
        elif latent.is_joined(q, k, v):
            more["latent"] = latent.JOINED
        operands = (Operand.of(q), Operand.of(k), Operand.of(v))
        return self._template._replace(batch=batch, q_len=q_len, kv_len=kv_len, operands=operands, band=band, **more)

    def _objections(self, name: str, problem: Problem, backward: bool) -> list[str]:
        backend = BACKENDS[name]
        if problem.lists is not None:
            part = backend.for_lists
            return ["does not take lists of keys"] if part is None else part.objections(problem, backward)
        if problem.is_quantized or problem.latent:  # how it reaches the backend depends on the lengths
            if backward:
                return backend.objections(problem, backward)
            backend, steps = _forward_route(backend, problem)
            return backend.objections(inner_problem(steps, problem), backward)
        # A band loses the bounds that hide nothing at these lengths, and with them the features that it needs.
        key = (name, backward, problem.band)
        if (declared := self._declared.get(key)) is None:
            absent = backend.unavailable(problem.device)
            own = [absent] if absent else backend.capabilities(backward).declared_objections(problem, backward)
            declared = self._declared[key] = own
        reasons = declared or backend.capabilities(backward).broken_rules(problem)
        return backend.objections(problem, backward) if reasons and backend.extension is not None else reasons

    def select(self, problem: Problem, backward: bool) -> Selection:
        options = self.options
        op = options.backward_op if backward else options.forward_op
        # Each backend draws its own dropout pattern, so one must then run both passes.
        both = problem.dropout > 0 and options.passes != FORWARD
        if both:
            if options.forward_op and options.backward_op and options.forward_op != options.backward_op:
                raise ValueError(
                    f"op: dropout needs one backend for both passes, got {options.forward_op} and {options.backward_op}"
                )
            op = options.forward_op or options.backward_op

        def objections(name: str) -> list[str]:
            if name not in BACKENDS:
                return ["is not part of fusedops"]
            if not both:
                return self._objections(name, problem, backward)
            if failure := _failed_with_dropout.get((name, _either_pass(problem))):
                return [failure]
            return list(dict.fromkeys(self._objections(name, problem, False) + self._objections(name, problem, True)))

        return Selection(
            lambda: f"the {'backward' if backward else 'forward'} pass of attention with {problem}",
            preference(bucket_bounds(problem), backward and not both),
            Override((op,), "op=") if op else self.override,
            objections,
        )


def _forward_route(backend: Backend, problem: Problem) -> tuple[Backend, Steps]:
    """The backend's part that serves the call, and the adapters on the way to it."""
    if problem.lists is not None:
        return backend.serving(problem, False), ()
    if problem.latent:
        return (backend, (JoinKeys,)) if backend.for_latent is None or problem.is_empty else (backend.for_latent, ())
    if not problem.is_quantized:
        return backend, ()
    takes = not problem.is_empty and backend.takes_quantized(inner_problem((LeaveOutShift,), problem))
    return backend, (LeaveOutShift,) if takes else (LeaveOutShift, ScaleAroundSharedKeys, GatherListedPages, Dequantize)


def _either_pass(problem: Problem) -> Problem:
    """Removes what may differ between the plan of a forward pass and that of its backward."""
    bias = problem.bias and problem.bias._replace(needs_gradient=False, strides=(), aligned=True)
    return problem._replace(operands=(), forced=False, modifiers=problem.modifiers._replace(bias=bias))


def _placement(call: Call) -> tuple[Any, ...]:
    q, k, v, _, modifiers, _ = call
    alignment = (q.data_ptr() & 15, k.data_ptr() & 15, v.data_ptr() & 15)
    bias = modifiers.bias is None or (modifiers.bias.stride(), modifiers.bias.data_ptr() & 15)
    return q.stride(), k.stride(), v.stride(), alignment, bias


class _BackwardForm(NamedTuple):
    """What only the backward pass itself learns."""

    lse_gradient: bool
    shared_gradients: bool


_Bucket = dict[_BackwardForm | None, tuple[str, Kernel[Any]]]
"""The kernels of a length bucket that have been seen to work, with their backends. The key None is the forward pass."""


@dataclass(slots=True)
class PlannedPass:
    """One pass of a plan. Until a call has returned, its backend may still give way to the next."""

    backend: str
    run: Runner
    takes_any_view: bool = False


class Plan:
    forward: PlannedPass

    def __init__(self, kind: Kind, call: Call) -> None:
        self.kind = kind
        self.problem = problem = kind.problem(call)
        self._backwards: dict[tuple[bool, bool], PlannedPass] = {}
        self._bucket: _Bucket = {}
        if has_buckets(problem):
            key = (kind, bucket_of(problem))
            self._bucket = bucket if (bucket := _BUCKETS.get(key)) is not None else _BUCKETS.add(key, {})
        passes = kind.options.passes
        if passes & BACKWARD:
            self._placement = _placement(call)
            if not self._bucket:
                kind.select(problem, backward=True).require()
        if passes & FORWARD:
            self.forward = self._from_bucket(None, problem) or self._serve(None, problem, kind.select(problem, False))

    def forward_into(self, out: Tensor, call: Call) -> Outputs:
        """Lets the kernel write to `out` if it can. Otherwise the results are in new memory, as usual."""
        problem = self.problem
        is_plain = type(out) is Tensor and out.dtype == problem.dtype and not out.requires_grad
        if not (self.forward.takes_any_view and is_plain and out.is_contiguous() and out.data_ptr() % 16 == 0):
            return self.forward.run(call)
        if any(share_storage(out, x) for x in call.operands):
            return self.forward.run(call)
        increment_versions((out,))
        return self.forward.run(call, out.view(problem.batch, problem.q_len, problem.heads, problem.value_dim))

    def _from_bucket(self, form: _BackwardForm | None, problem: Problem) -> PlannedPass | None:
        if (found := self._bucket.get(form)) is None:
            return None
        backend, kernel = found
        assert kernel.resize is not None
        run = kernel.resize(problem)
        finished = self._finished(form, run)
        return PlannedPass(backend, finished, kernel.takes_any_view and finished is run)

    def _serve(self, form: _BackwardForm | None, problem: Problem, selection: Selection) -> PlannedPass:
        plan_pass = _plan_forward if form is None else _plan_backward
        kernels: dict[str, Kernel[Any]] = {}

        def plan(name: str, *_: Any) -> Runner:
            kernels[name] = plan_pass(problem, name, self.kind.override)
            return self._finished(form, kernels[name].run)

        def run_first(argument: Any) -> Any:
            results = fallback.run(argument)
            kernel = kernels[fallback.backend]
            planned.backend, planned.run = fallback.backend, fallback.run
            planned.takes_any_view = kernel.takes_any_view and fallback.run is kernel.run
            if kernel.resize is not None:
                self._bucket[form] = fallback.backend, kernel
            return results

        fallback = (
            Fallback(selection, plan, on_failure=self._note_failure) if form is None else Fallback(selection, plan)
        )
        planned = PlannedPass(fallback.backend, run_first)
        return planned

    def _finished(self, form: _BackwardForm | None, run: Runner) -> Runner:
        """Gives the results the caller's layout and dtype, if they differ from the kernel's."""
        layout, dtype = self.kind.layout, self.kind.options.output_dtype
        if form is not None:
            return run if layout.is_canonical else layout.backward(run)
        if not layout.is_canonical:
            run = layout.forward(run)
        if dtype is None or dtype == self.problem.out_dtype:
            return run
        return functools.partial(_cast_output, run, dtype)

    def _note_failure(self, name: str, error: KernelUnavailable) -> None:
        if self.problem.dropout:
            _failed_with_dropout[name, _either_pass(self.problem)] = str(error)

    def _serve_backward(self, form: _BackwardForm) -> PlannedPass:
        exact = self.problem._replace(latent=0, **form._asdict())
        if resized := self._from_bucket(form, exact):
            return resized
        selection = self.kind.select(self.problem, backward=True)
        if self.problem.dropout:  # no other backend knows the pattern
            only = Override((selection.require(),), "the forward pass, which drew the dropout pattern,")
            selection = Selection(selection.subject, (), only, selection.objections)
        return self._serve(form, exact, selection)

    def backward(self, saved: Saved) -> Grads:
        """Planned at its first use, when it is known whether the LSE has a gradient."""
        call, problem = saved.call, self.problem
        if _placement(call) != self._placement:  # a hook offloaded the tensors
            return plan_for(call, self.kind.options).backward(saved)
        shared = not problem.traced and share_storage(call.q, call.k) and share_storage(call.q, call.v)
        form = (saved.d_lse is not None, shared)
        if (served := self._backwards.get(form)) is None:
            served = self._backwards[form] = self._serve_backward(_BackwardForm(*form))
        dtype = problem.out_dtype
        if saved.out.dtype != dtype or saved.d_out.dtype != dtype:
            saved = saved._replace(out=saved.out.to(dtype), d_out=saved.d_out.to(dtype))
        functions = call.modifiers.functions
        if functions is None or functions.score is None:
            return served.run(saved)
        score = functions.score.with_gradients()
        grads = served.run(saved._replace(call=call.with_functions(functions._replace(score=score))))
        return grads._replace(captured=score.spread_gradients())


def _checks(backend: Backend, override: Override) -> Steps:
    if backend.checks_sequences:
        return ()
    with_triton = backend.name != "torch" and "triton" not in override.disabled
    return (functools.partial(CheckSequences, with_triton=with_triton),)


def _plan_forward(problem: Problem, name: str, override: Override) -> Kernel[Forward]:
    backend, steps = _forward_route(BACKENDS[name], problem)

    def plan(seen: Problem) -> Kernel[Forward]:
        return (empty if problem.is_empty else backend.serving(seen, False)).plan_forward(seen)

    return adapted_forward((*_checks(backend, override), *steps), plan, problem)


def _plan_backward(problem: Problem, name: str, override: Override) -> Kernel[Backward]:
    backend = BACKENDS[name].serving(problem, True)
    plan = (empty if problem.is_empty else backend).plan_backward
    return adapted_backward(_checks(backend, override), plan, problem)


def _cast_output(kernel: Forward, dtype: torch.dtype | None, call: Call) -> Outputs:
    outputs = kernel(call)
    return outputs._replace(out=outputs.out.to(dtype))


def settings_for(q: Tensor) -> Hashable:
    """What a plan depends on outside the call."""
    return (
        _environment(),
        deterministic(),
        q.dtype is torch.float32 and tf32_is_allowed(),
        current_flash_attention_impl(),
    )


def _kind(call: Call, options: Options, settings: Hashable, types: Hashable) -> Kind:
    """The key holds everything that a `Kind` reads. `types` are the dtypes and devices of q, k and v."""
    q, k, v, mask, modifiers, quantization = call
    key = (
        q.shape[2:], k.shape[2:], v.shape[2:], types,
        shares_key_heads(q, k, v),
        mask.seqs and mask.seqs.packing.layout, mask.lists is None,
        modifiers is NO_MODIFIERS or modifiers.kind(),
        quantization is None, options, settings,
    )  # fmt: skip
    return _KINDS.get(key) or _KINDS.add(key, Kind(call, options))


def kind_of(call: Call, options: Options) -> Kind:
    if any(x.layout != torch.strided or x.is_nested for x in call.operands):
        validate.check_kind(call, options)
    q, k, v = call.operands
    return _kind(call, options, settings_for(q), (q.dtype, k.dtype, v.dtype, q.device, k.device, v.device))


def plan_for(call: Call, options: Options, view: View | None = None) -> Plan:
    """Returns the plan of the call, or with a `view` that of `view.inputs(call)`.

    The key holds everything that validation and planning read.
    """
    q, k, v, (band, seqs, lists), modifiers, quantization = call
    try:
        settings, k_address, v_address = settings_for(q), k.data_ptr(), v.data_ptr()
        types = (q.dtype, k.dtype, v.dtype, q.device, k.device, v.device)
        key = (
            q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), types,
            q.data_ptr() & 15, k_address & 15, v_address & 15, k_address == v_address,
            band, options, settings, view,
            modifiers is NO_MODIFIERS or modifiers.key(),
            quantization and tuple(x is None or form(x) for x in quantization),
            seqs and seqs.key(), lists and lists.key(),
        )  # fmt: skip
    except RuntimeError:  # a sparse or nested tensor has no strides; the validator says which it is
        validate.check_call(call, options)
        raise
    if (plan := PLANS.get(key)) is not None:
        return plan
    if view is not None:
        call = view.inputs(call)
    return PLANS.add(key, Plan(_kind(call, options, settings, types), call))
