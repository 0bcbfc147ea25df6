"""xFormers' operator interface. An operator class names a backend for `op=` and reports what it takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .._attention import routes, validate
from .._attention.call import BACKWARD, FORWARD, Call, Options, Saved
from .._attention.problem import default_output_dtype
from .._attention.quantization.scaled_tensor import ScaledTensor, pack_fp8_tensorwise_per_head
from .._attention.routes import inquiries
from .._attention.routes.inquiries import Capabilities, Feature
from . import attn_bias
from ._lowering import lower
from .attn_bias import AttentionBias

__all__ = [
    "AttentionBwOpBase",
    "AttentionFwOpBase",
    "AttentionOp",
    "AttentionOpBase",
    "Context",
    "Gradients",
    "Inputs",
    "ScaledTensor",
    "pack_fp8_tensorwise_per_head",
]


@dataclass
class Inputs:
    query: Tensor
    key: Tensor
    value: Tensor
    attn_bias: Tensor | AttentionBias | None = None
    p: float = 0.0
    scale: float | None = None
    output_dtype: torch.dtype | None = None
    is_partial: bool = False

    @property
    def device(self) -> torch.device:
        return self.query.device

    @property
    def scale_float(self) -> float:
        return self.query.shape[-1] ** -0.5 if self.scale is None else self.scale

    @property
    def nbytes(self) -> int:
        return sum(x.untyped_storage().nbytes() for x in (self.query, self.key, self.value))

    def validate_inputs(self) -> None:
        validate.check_call(*self._call(FORWARD))

    def normalize_bmhk(self) -> tuple[int, ...]:
        """Gives three-dimensional inputs a head dimension, in place. Returns the shape of the caller's output."""
        self.validate_inputs()
        shape = (*self.query.shape[:-1], self.value.shape[-1])
        if self.query.ndim == 3:
            self.query, self.key, self.value = (x.unsqueeze(2) for x in (self.query, self.key, self.value))
            if isinstance(self.attn_bias, Tensor) and self.attn_bias.ndim == 3:
                self.attn_bias = self.attn_bias.unsqueeze(1)
        return shape

    def get_qkv_in_bmghk(self) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (x[(slice(None),) * 2 + (None,) * (5 - x.ndim)] for x in (self.query, self.key, self.value))
        return q, k, v

    def get_output_dtype(self) -> torch.dtype:
        if self.output_dtype is not None:
            return self.output_dtype
        return (
            torch.float32
            if self.is_partial and self.query.dtype != torch.float64
            else default_output_dtype((self.value if self.query.dtype == torch.int8 else self.query).dtype)
        )

    def _lowered(self) -> Call:
        return lower(self.query, self.key, self.value, self.attn_bias)

    def _call(self, passes: int, forward_op: str = "", backward_op: str = "") -> tuple[Call, Options]:
        call = self._lowered()
        options = routes.make_options(
            call, self.p, self.scale, self.output_dtype, (forward_op, backward_op), self.is_partial
        )
        bias = call.modifiers.bias
        bias_gradient = passes != FORWARD and bias is not None and bias.requires_grad
        return call, options._replace(passes=passes, bias_gradient=bias_gradient)

    def _chosen_op(self, passes: int, forward_op: str = "") -> Any:
        """The operator class of the backend that would run the first of `passes`."""
        call, options = self._call(passes, forward_op)
        backward = passes == BACKWARD
        return _op_class(inquiries.chosen_backend(call, options, backward), backward)


@dataclass
class Context:
    lse: Tensor
    out: Tensor
    op_bw: type[AttentionBwOpBase] | None = None
    rng_state: Any = None
    qkv_share_storage: bool = False

    def get_padded_lse(self, pad_to: int, force_pad_inf: bool = False) -> Tensor:
        lse = self.lse[..., : self.out.shape[1]] if force_pad_inf else self.lse
        return F.pad(lse, (0, -lse.shape[-1] % pad_to), value=torch.inf)


@dataclass
class Gradients:
    dq: Tensor
    dk: Tensor
    dv: Tensor
    db: Tensor | None = None


_OWN_MASKS = ("BlockDiagonalLocalAttentionFromBottomRightMask",)
"""xFormers lacks these, and its users build one mask of each type that an operator lists."""


def _mask_types(features: frozenset[Feature]) -> tuple[type, ...]:
    needs = {
        "WithTensorBias": Feature.BIAS,
        "Local": Feature.WINDOW,
        "BottomRight": Feature.BOTTOM_RIGHT,
        "Paged": Feature.PAGED,
        "Padded": Feature.PADDED,
        "Gappy": Feature.GAPPY,
        "BlockDiagonal": Feature.PACKED,
    }
    names = [name for name in attn_bias.__all__ if name.endswith(("Mask", "TensorBias")) and name not in _OWN_MASKS]
    taken = [
        getattr(attn_bias, name)
        for name in names
        if all(need in features for part, need in needs.items() if part in name)
    ]
    return (type(None), *([Tensor] if Feature.BIAS in features else []), *taken)


_OP_CLASSES: dict[tuple[str, bool], type[AttentionOpBase]] = {}
"""By backend, and whether it is for the backward pass: the first class that names them."""


def _op_class(backend: str, backward: bool) -> type[AttentionOpBase]:
    if (backend, backward) not in _OP_CLASSES:
        name, base = ("BwOp", AttentionBwOpBase) if backward else ("FwOp", AttentionFwOpBase)
        type(name, (base,), {"NAME": backend + name[0]}, backend=backend)
    return _OP_CLASSES[backend, backward]


class AttentionOpBase:
    """Used as a class and never instantiated. The attributes in capitals follow the backend's capabilities."""

    NAME: ClassVar[str] = ""
    OPERATOR_CATEGORY: ClassVar[str] = "memory_efficient_attention"
    OPERATOR: ClassVar[Any] = None
    SUPPORTED_DEVICES: ClassVar[set[str]] = {"cuda"}
    SUPPORTED_DTYPES: ClassVar[set[torch.dtype]] = {torch.float16, torch.bfloat16}
    SUPPORTED_MAX_K: ClassVar[float] = float("inf")
    SUPPORTED_MIN_K: ClassVar[int] = 0
    SUPPORTED_ATTN_BIAS_TYPES: ClassVar[tuple[type, ...]] = (type(None),)
    CUDA_MINIMUM_COMPUTE_CAPABILITY: ClassVar[tuple[int, int]] = (5, 0)
    CUDA_MAXIMUM_COMPUTE_CAPABILITY: ClassVar[tuple[int, int] | None] = None
    SUPPORTS_DROPOUT: ClassVar[bool] = False
    SUPPORTS_DIFFERENT_VALUE_EMBED: ClassVar[bool] = False
    SUPPORTS_CUSTOM_SCALE: ClassVar[bool] = True
    SUPPORTS_OUTPUT_DTYPE: ClassVar[bool] = True
    SUPPORTS_PARTIAL: ClassVar[bool] = True
    SUPPORTS_BMGHK: ClassVar[bool] = True
    IS_DETERMINISTIC: ClassVar[bool] = True
    VARLEN_LSE_PACKED: ClassVar[bool] = True

    _BACKEND: ClassVar[str] = ""
    """Empty leaves the choice to dispatch."""
    _IS_BACKWARD: ClassVar[bool] = False

    def __init_subclass__(cls, backend: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if backend is None:
            return
        cls._BACKEND = backend
        _OP_CLASSES.setdefault((backend, cls._IS_BACKWARD), cls)
        record = inquiries.backend_named(backend or "torch")
        if record is not None:
            cls.OPERATOR = cls.apply  # type: ignore[attr-defined]
            cls._declare(record.backward if cls._IS_BACKWARD else record.forward)
            if record.name == "torch":
                cls.SUPPORTED_DEVICES = {"cpu", "cuda"}
            elif record.archs is not None:
                cls.CUDA_MINIMUM_COMPUTE_CAPABILITY, cls.CUDA_MAXIMUM_COMPUTE_CAPABILITY = (
                    divmod(arch, 10) for arch in record.archs
                )

    @classmethod
    def _declare(cls, capabilities: Capabilities) -> None:
        cls.SUPPORTED_DTYPES = set(capabilities.dtypes or (torch.float16, torch.bfloat16, torch.float32, torch.float64))
        cls.SUPPORTED_MAX_K = capabilities.max_head_dim or float("inf")
        cls.SUPPORTED_ATTN_BIAS_TYPES = _mask_types(capabilities.features)
        cls.SUPPORTS_DROPOUT = Feature.DROPOUT in capabilities.features
        cls.SUPPORTS_DIFFERENT_VALUE_EMBED = Feature.VALUE_DIM in capabilities.features

    @classmethod
    def is_available(cls) -> bool:
        """Whether this installation has the kernel, whatever the device."""
        record = inquiries.backend_named(cls._BACKEND or "torch")
        return record is not None and inquiries.is_installed(record)

    @classmethod
    def shape_not_supported_reasons(cls, Mq: int, Mkv: int, K: int, Kv: int) -> list[str]:
        reasons = []
        if Kv != K and not cls.SUPPORTS_DIFFERENT_VALUE_EMBED:
            reasons.append(f"does not take {Feature.VALUE_DIM.value}")
        if max(K, Kv) > cls.SUPPORTED_MAX_K or min(K, Kv) < cls.SUPPORTED_MIN_K:
            reasons.append(f"takes head sizes from {cls.SUPPORTED_MIN_K} to {cls.SUPPORTED_MAX_K}, not {K} and {Kv}")
        return reasons

    @classmethod
    def not_supported_reasons(cls, d: Inputs) -> list[str]:
        record = inquiries.backend_named(cls._BACKEND or "torch")
        if record is None:
            return [f"{cls._BACKEND} is not part of fusedops"]
        call, options = d._call(BACKWARD if cls._IS_BACKWARD else FORWARD, cls._BACKEND)
        problem = inquiries.problem_of(call, options)
        # A subclass may narrow what the backend takes.
        narrowed = cls.shape_not_supported_reasons(problem.q_len, problem.kv_len, problem.head_dim, problem.value_dim)
        if problem.dtype not in cls.SUPPORTED_DTYPES:
            narrowed.append(f"does not take {problem.dtype}")
        return record.objections(problem, cls._IS_BACKWARD) or narrowed

    @classmethod
    def supports(cls, d: Inputs) -> bool:
        return not cls.not_supported_reasons(d)


class AttentionFwOpBase(AttentionOpBase):
    ERROR_ATOL: ClassVar[dict[torch.dtype, float]] = {torch.float32: 3e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
    ERROR_RTOL: ClassVar[dict[torch.dtype, float]] = {torch.float32: 2e-5, torch.float16: 4e-4, torch.bfloat16: 5e-3}

    _PARTIAL_DTYPE: ClassVar[torch.dtype | None] = None

    @classmethod
    def apply(cls, inp: Inputs, needs_gradient: bool) -> tuple[Tensor, Context | None]:
        with torch.no_grad():
            call, options = inp._call(FORWARD, cls._BACKEND)
            dtype = inp.output_dtype or (cls._PARTIAL_DTYPE if inp.is_partial else None)
            options = options._replace(output_dtype=dtype)
            if not (needs_gradient or inp.is_partial):
                return routes.attend(call, options)[0], None
            out, lse, state, _ = routes.forward_alone(call, options)
        assert lse is not None
        return out, Context(lse, out, inp._chosen_op(BACKWARD, cls._BACKEND) if inp.p else None, state)


class AttentionBwOpBase(AttentionOpBase):
    ERROR_ATOL: ClassVar[dict[torch.dtype, float]] = {torch.float32: 9e-4, torch.float16: 0.2, torch.bfloat16: 0.9}
    ERROR_RTOL: ClassVar[dict[torch.dtype, float]] = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 0.1}
    SUPPORTS_ATTN_BIAS_GRAD: ClassVar[bool] = False

    _IS_BACKWARD = True

    @classmethod
    def _declare(cls, capabilities: Capabilities) -> None:
        super()._declare(capabilities)
        cls.SUPPORTS_ATTN_BIAS_GRAD = Feature.BIAS_GRADIENT in capabilities.features
        cls.IS_DETERMINISTIC = Feature.DETERMINISM in capabilities.features

    @classmethod
    def apply(cls, ctx: Context, inp: Inputs, grad: Tensor) -> Gradients:
        if inp.p and (ctx.op_bw is None or ctx.op_bw._BACKEND != cls._BACKEND):
            raise ValueError(
                f"ctx: with dropout, the backward must be ctx.op_bw, whose backend drew the pattern, not {cls.NAME}"
            )
        with torch.no_grad():
            call, options = inp._call(BACKWARD, backward_op=cls._BACKEND)
            saved = Saved(call, ctx.out, ctx.lse[..., : call.q.shape[1]], grad, None, ctx.rng_state)
            grads = routes.backward_alone(saved, options)
        return Gradients(grads.q, grads.k, grads.v, grads.bias)


AttentionOp = tuple[type[AttentionFwOpBase] | None, type[AttentionBwOpBase] | None]
