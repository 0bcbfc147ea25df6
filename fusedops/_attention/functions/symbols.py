"""The stand-ins on which a function runs, and the record that they write.

A record is text, one line for each value: its operation, its dtype, and the lines of its operands. Numbers and tensors
stay outside the text, so that a new value needs no new kernel.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

DTYPES = {
    "bool": torch.bool,
    "uint8": torch.uint8,
    "int8": torch.int8,
    "int16": torch.int16,
    "int32": torch.int32,
    "int64": torch.int64,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "float64": torch.float64,
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
HALVES = (torch.float16, torch.bfloat16)
"""Arithmetic on these is done in float32, as in PyTorch's compiled kernels."""

OPERATIONS: dict[str, Any] = {}
"""By PyTorch's names. `vocabulary.py` fills it."""


class Uncompilable(Exception):
    """Its argument names what a function does that our kernels cannot."""


class Record:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lines: list[str] = []
        self.tensors: list[Tensor] = []
        self.integers: list[Any] = []
        self.reals: list[float] = []

    def write(self, operation: str, dtype: torch.dtype, *operands: Symbol) -> Symbol:
        line = f"{operation} {NAMES[dtype]}"
        for operand in operands:
            line = f"{line} {operand.line}"
        self.lines.append(line)
        return Symbol(self, len(self.lines) - 1, dtype)

    def number(self, value: Any, dtype: torch.dtype) -> Symbol:
        if dtype.is_floating_point:
            self.reals.append(value * 1.0)
            return self.write(f"real:{len(self.reals) - 1}", dtype)
        if dtype == torch.bool:
            return self.write(f"constant:{int(bool(value))}", dtype)
        self.integers.append(value if isinstance(value, torch.SymInt) else int(value))
        return self.write(f"integer:{len(self.integers) - 1}", dtype)

    def load(self, tensor: Tensor, indices: tuple[Symbol, ...]) -> Symbol:
        if tensor.dtype not in NAMES or tensor.layout != torch.strided:
            raise Uncompilable(f"a captured tensor of {tensor.dtype} and {tensor.layout}")
        if tensor.device != self.device:
            if tensor.ndim:
                raise ValueError(f"captures a tensor on {tensor.device}, but runs on {self.device}")
            if tensor.device.type == "cpu" and type(tensor) is Tensor and not tensor.requires_grad:
                return self.number(tensor.item(), widened(tensor.dtype))
            tensor = tensor.to(self.device)
        self.tensors.append(tensor)
        return self.write(f"load:{len(self.tensors) - 1}", widened(tensor.dtype), *indices)

    def operand(self, x: Any) -> Any:
        """A symbol, or a Python number, whose dtype follows from the other operands."""
        if isinstance(x, (Symbol, bool, int, float, torch.SymInt, torch.SymFloat)):
            return x
        if isinstance(x, Tensor) and x.numel() == 1:
            return self.load(x.reshape(()) if x.ndim else x, ())
        raise Uncompilable("an operand that is not a scalar")

    def convert(self, x: Any, dtype: torch.dtype) -> Symbol:
        if not isinstance(x, Symbol):
            return self.number(x, dtype)
        return x if x.dtype == dtype else self.write("cast", dtype, x)


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def _perform(name: str, arguments: Any, options: Any) -> Any:
    if name.startswith("__"):
        name = name.strip("_")
        name = f"{name[1:]}_" if name not in OPERATIONS and name.startswith("i") else name
    if name.endswith("_") and isinstance(arguments[0], Symbol):
        return arguments[0].assign(_perform(name[:-1], arguments, options))
    if name not in OPERATIONS:
        raise Uncompilable(name)
    for x in (*arguments, *options.values()):
        for part in x if isinstance(x, (tuple, list)) else (x,):
            if isinstance(part, (Symbol, Slice)):
                return OPERATIONS[name](part.record, *arguments, **options)
    raise Uncompilable(name)


def _method(name: str) -> Any:
    def method(self: Symbol, *others: Any) -> Any:
        return OPERATIONS[name](self.record, self, *others)

    return method


def _in_place(name: str) -> Any:
    return lambda self, other: _perform(f"{name}_", (self, other), {})


class _Traced:
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        # The function takes the condition first, and the method second.
        return _perform("torch.where" if function is torch.where else function.__name__, arguments, options or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name.removesuffix("_") not in OPERATIONS:
            raise Uncompilable(name)
        return lambda *arguments, **options: _perform(name, (self, *arguments), options)


class Symbol(_Traced):
    """A scalar: the score, an index, or something computed from them."""

    shape = ()
    ndim = 0

    def __init__(self, record: Record, line: int, dtype: torch.dtype) -> None:
        self.record = record
        self.line = line
        self.dtype = dtype
        self.device = record.device

    def assign(self, value: Symbol) -> Symbol:
        """In place, as for a tensor: every name for it sees the change."""
        if not torch.can_cast(value.dtype, self.dtype):
            raise Uncompilable(f"an operation in place on {self.dtype} that gives {value.dtype}")
        self.line = self.record.convert(value, self.dtype).line
        return self

    def __bool__(self) -> NoReturn:
        raise ValueError("branches on an index or a score; use torch.where, & and | in place of if, and, or")

    __add__ = _method("add")
    __radd__ = _method("radd")
    __sub__ = _method("sub")
    __rsub__ = _method("rsub")
    __mul__ = _method("mul")
    __rmul__ = _method("rmul")
    __truediv__ = _method("truediv")
    __rtruediv__ = _method("rtruediv")
    __floordiv__ = _method("floordiv")
    __rfloordiv__ = _method("rfloordiv")
    __mod__ = _method("mod")
    __rmod__ = _method("rmod")
    __pow__ = _method("pow")
    __rpow__ = _method("rpow")
    __and__ = _method("and")
    __rand__ = _method("rand")
    __or__ = _method("or")
    __ror__ = _method("ror")
    __xor__ = _method("xor")
    __rxor__ = _method("rxor")
    __lshift__ = _method("lshift")
    __rlshift__ = _method("rlshift")
    __rshift__ = _method("rshift")
    __rrshift__ = _method("rrshift")
    __iadd__ = _in_place("add")
    __isub__ = _in_place("sub")
    __imul__ = _in_place("mul")
    __itruediv__ = _in_place("truediv")
    __ifloordiv__ = _in_place("floordiv")
    __imod__ = _in_place("mod")
    __iand__ = _in_place("and")
    __ior__ = _in_place("or")
    __ixor__ = _in_place("xor")
    __lt__ = _method("lt")
    __le__ = _method("le")
    __gt__ = _method("gt")
    __ge__ = _method("ge")
    __eq__ = _method("eq")
    __ne__ = _method("ne")
    __neg__ = _method("neg")
    __pos__ = _method("positive")
    __abs__ = _method("abs")
    __invert__ = _method("invert")


class Slice(_Traced):
    """A captured tensor with only its first dimensions indexed, as `bias[b]` in `bias[b][h]`."""

    def __init__(self, record: Record, tensor: Tensor, indices: tuple[Symbol, ...]) -> None:
        self.record = record
        self.tensor = tensor
        self.indices = indices

    def __getitem__(self, index: Any) -> Any:
        return OPERATIONS["getitem"](self.record, self, index)

    def __iter__(self) -> Any:
        return iter([self[place] for place in range(self.tensor.shape[len(self.indices)])])
