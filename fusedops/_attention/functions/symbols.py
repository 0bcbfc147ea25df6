"""The stand-ins on which a function runs, and the record that they write.

A record is text, one line for each value: its operation, its dtype, and the lines of its operands. Numbers and tensors
stay outside the text, so that a new value needs no new kernel.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._runtime.torch_private import forward_gradients_enabled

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
"""Those on scalars, by PyTorch's names. `vocabulary.py` fills it. Given rows, they apply to each element."""
ROW_OPERATIONS: dict[str, Any] = {}
"""Those that index, reshape or reduce. `rows.py` fills it."""

LONGEST_ROW = 128
"""A row is unrolled into one line for each element."""

_NUMBERS = (bool, int, float, torch.SymInt, torch.SymFloat)
_PYTORCHS_MODULES = (None, "torch", "torch._tensor", "torch._C", "torch._C._nn", "torch.nn.functional")


class Uncompilable(Exception):
    """Its argument names what a function does that our kernels cannot."""


class Record:
    def __init__(self, device: torch.device, has_gradient: bool = False) -> None:
        self.device = device
        self.has_gradient = has_gradient
        """Whether the result may be differentiated, so that it matters where the function turns autograd off."""
        self.lines: list[str] = []
        self.tensors: list[Tensor] = []
        self.integers: list[Any] = []
        self.reals: list[float] = []
        self._places: dict[int, int] = {}

    def append(self, operation: str, dtype: torch.dtype, *operands: Symbol) -> Symbol:
        line = f"{operation} {_WORKING_NAMES[dtype]}"
        for operand in operands:
            line = f"{line} {operand.line}"
        self.lines.append(line)
        return Symbol(self, len(self.lines) - 1, dtype)

    def write(self, operation: str, dtype: torch.dtype, *operands: Symbol) -> Symbol:
        return self.under_grad_mode(self.append(operation, dtype, *operands))

    def is_without_autograd(self) -> bool:
        return self.has_gradient and not torch.is_grad_enabled()

    def under_grad_mode(self, result: Symbol) -> Symbol:
        """What a function computes under `no_grad` passes no gradient on."""
        if not (self.has_gradient and result.dtype.is_floating_point) or torch.is_grad_enabled():
            return result
        if not forward_gradients_enabled():  # only the `forward` of an autograd.Function turns both modes off
            raise Uncompilable("an autograd.Function")
        return self.append("detach", result.dtype, result)

    def constant(self, value: int, dtype: torch.dtype) -> Symbol:
        """An integer that is part of the text."""
        return self.append(f"constant:{value}", dtype)

    def number(self, value: Any, dtype: torch.dtype) -> Symbol:
        if isinstance(value, torch.SymFloat):  # as a plain number, it would tie a compiled graph to its value
            return self.convert(
                self.load(torch.scalar_tensor(value, dtype=torch.float64, device=self.device), ()), dtype
            )
        if isinstance(value, torch.SymInt) and dtype != torch.int64:
            return self.convert(self.number(value, torch.int64), dtype)
        if dtype.is_floating_point:
            self.reals.append(float(value))
            return self.append(f"real:{len(self.reals) - 1}", dtype)
        if dtype == torch.bool:
            return self.constant(int(bool(value)), dtype)
        self.integers.append(value if isinstance(value, torch.SymInt) else int(value))
        return self.append(f"integer:{len(self.integers) - 1}", dtype)

    def load(self, tensor: Tensor, indices: tuple[Symbol, ...]) -> Symbol:
        if tensor.dtype not in NAMES or tensor.layout != torch.strided:
            raise Uncompilable(f"a captured tensor of {tensor.dtype} and {tensor.layout}")
        if tensor.device != self.device:
            if tensor.ndim:
                raise ValueError(f"captures a tensor on {tensor.device}, but runs on {self.device}")
            if tensor.device.type == "cpu" and type(tensor) is Tensor and not tensor.requires_grad:
                return self.number(tensor.item(), tensor.dtype)
            tensor = tensor.to(self.device)
        place = self._places.setdefault(id(tensor), len(self.tensors))
        if place == len(self.tensors):
            self.tensors.append(tensor)
        return self.write(f"load:{place}", tensor.dtype, *indices)

    def operand(self, x: Any) -> Any:
        """A symbol, or a Python number, whose dtype follows from the other operands."""
        if isinstance(x, Symbol) or type(x) in _NUMBERS:
            return x
        if isinstance(x, Tensor) and x.numel() == 1:
            return self.load(x.reshape(()) if x.ndim else x, ())
        if isinstance(x, Row) and x.shape == (1,):
            return x.elements()[0]
        if type(x).__module__ == "numpy" and x.ndim == 0:
            x = x.item()
        if isinstance(x, _NUMBERS):
            return x
        raise Uncompilable("an operand that is not a scalar")

    def convert(self, x: Any, dtype: torch.dtype) -> Symbol:
        """Converts as type promotion does, which rounds nothing to 16 bits."""
        if not isinstance(x, Symbol):
            return self.number(x, dtype)
        if x.dtype == dtype:
            return x
        return Symbol(self, x.line, dtype) if widened(x.dtype) == widened(dtype) else self.write("cast", dtype, x)

    def cast(self, x: Any, dtype: torch.dtype) -> Symbol:
        """As `Tensor.to` does, which gives the tensor itself if it has that dtype."""
        if isinstance(x, Symbol) and x.dtype == dtype:
            return x
        x = self.convert(x, dtype)
        return self.write(f"to_{NAMES[dtype]}", dtype, x) if dtype in HALVES else self.under_grad_mode(x)


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


_WORKING_NAMES = {dtype: NAMES[widened(dtype)] for dtype in NAMES}


def _is_row(x: Any) -> bool:
    return isinstance(x, Row) or (isinstance(x, Tensor) and x.numel() != 1)


def as_row(record: Record, x: Any) -> Row:
    return x if isinstance(x, Row) else CapturedRow(record, x, ())


def apply_to_each(record: Record, operation: Any, arguments: Any, options: Any) -> Any:
    """Applies an operation on scalars. Rows among the arguments broadcast, and then give a row."""
    given = (*arguments, *options.values())
    rows = {id(x): as_row(record, x).elements() for x in given if _is_row(x)}
    if not rows:
        return operation(record, *arguments, **options)
    (length,) = torch.broadcast_shapes(*((len(elements),) for elements in rows.values()))

    def element(x: Any, place: int) -> Any:
        return rows[id(x)][place % len(rows[id(x)])] if id(x) in rows else x

    def result(place: int) -> Any:
        own_options = {name: element(x, place) for name, x in options.items()}
        return operation(record, *(element(x, place) for x in arguments), **own_options)

    return ComputedRow(record, [result(place) for place in range(length)])


def _perform(name: str, arguments: Any, options: Any) -> Any:
    if name.startswith("__"):
        name = name.strip("_")
        name = f"{name[1:]}_" if name not in OPERATIONS and name.startswith("i") else name
    if name.endswith("_"):
        if not isinstance(arguments[0], Symbol):
            raise Uncompilable(f"{name}, in place on a row or a captured tensor")
        return arguments[0].assign(_perform(name[:-1], arguments, options))
    parts = (part for x in (*arguments, *options.values()) for part in (x if isinstance(x, (tuple, list)) else (x,)))
    record = next((part.record for part in parts if isinstance(part, _Traced)), None)
    if record is not None and name in ROW_OPERATIONS:
        return ROW_OPERATIONS[name](record, *arguments, **options)
    if record is not None and name in ("to", "type_as") and len(arguments) > 1 and _is_row(arguments[1]):
        name, arguments = "to", (arguments[0], arguments[1].dtype, *arguments[2:])  # only its dtype is read
    if record is not None and name in OPERATIONS:
        return apply_to_each(record, OPERATIONS[name], arguments, options)
    raise Uncompilable(name)


def _method(name: str) -> Any:
    def method(self: _Traced, *others: Any) -> Any:
        if type(self) is Symbol and not (others and _is_row(others[0])):
            return OPERATIONS[name](self.record, self, *others)
        return _perform(name, (self, *others), {})

    return method


def _in_place(name: str) -> Any:
    return lambda self, other: _perform(f"{name}_", (self, other), {})


class _Traced:
    """Python's operators and PyTorch's functions, for scalars and rows."""

    record: Record
    shape: tuple[int, ...]
    __array_ufunc__ = None  # NumPy's numbers then leave an operator to us

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name = function.__name__
        if getattr(function, "__module__", None) not in _PYTORCHS_MODULES:
            return _foreign(function, arguments, options or {})
        # The function takes the condition first, and the method second.
        return _perform("torch.where" if function is torch.where else name, arguments, options or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name.removesuffix("_") not in OPERATIONS and name not in ROW_OPERATIONS:
            raise Uncompilable(name)
        return lambda *arguments, **options: _perform(name, (self, *arguments), options)

    def __getitem__(self, index: Any) -> Any:
        return ROW_OPERATIONS["getitem"](self.record, self, index)

    def __iter__(self) -> Any:
        if not self.shape:
            raise TypeError("iteration over a scalar")
        return iter([self[place] for place in range(self.shape[0])])

    def __bool__(self) -> NoReturn:
        raise ValueError("branches on an index or a score; use torch.where, & and | in place of if, and, or")

    def __matmul__(self, other: Any) -> Any:
        return _perform("matmul", (self, other), {})

    @property
    def device(self) -> torch.device:
        return self.record.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    __add__ = _method("add")
    __radd__ = _method("radd")
    __iadd__ = _in_place("add")
    __sub__ = _method("sub")
    __rsub__ = _method("rsub")
    __isub__ = _in_place("sub")
    __mul__ = _method("mul")
    __rmul__ = _method("rmul")
    __imul__ = _in_place("mul")
    __truediv__ = _method("truediv")
    __rtruediv__ = _method("rtruediv")
    __itruediv__ = _in_place("truediv")
    __floordiv__ = _method("floordiv")
    __rfloordiv__ = _method("rfloordiv")
    __ifloordiv__ = _in_place("floordiv")
    __mod__ = _method("mod")
    __rmod__ = _method("rmod")
    __imod__ = _in_place("mod")
    __pow__ = _method("pow")
    __rpow__ = _method("rpow")
    __ipow__ = _in_place("pow")
    __and__ = _method("and")
    __rand__ = _method("rand")
    __iand__ = _in_place("and")
    __or__ = _method("or")
    __ror__ = _method("ror")
    __ior__ = _in_place("or")
    __xor__ = _method("xor")
    __rxor__ = _method("rxor")
    __ixor__ = _in_place("xor")
    __lshift__ = _method("lshift")
    __rlshift__ = _method("rlshift")
    __ilshift__ = _in_place("lshift")
    __rshift__ = _method("rshift")
    __rrshift__ = _method("rrshift")
    __irshift__ = _in_place("rshift")
    __lt__ = _method("lt")
    __le__ = _method("le")
    __gt__ = _method("gt")
    __ge__ = _method("ge")
    __eq__ = _method("eq")
    __ne__ = _method("ne")
    __neg__ = _method("neg")
    __abs__ = _method("abs")
    __invert__ = _method("invert")
    __pos__ = _method("positive")


def _foreign(function: Any, arguments: Any, options: Any) -> Any:
    """An operator from outside PyTorch's own functions may mean anything, whatever its name.

    The exception is attention-gym's fast tanh, which comes inside an autograd.Function with the derivative of tanh.
    """
    if str(function) not in ("approx.tanh", "approx.tanh.default") or options or type(arguments[0]) is not Symbol:
        raise Uncompilable(str(getattr(function, "__name__", function)))
    (x,) = arguments
    return x.record.append("tanh", x.dtype, x)


class Symbol(_Traced):
    """A scalar: the score, an index, or something computed from them. `dtype` is the one that PyTorch would give it."""

    shape = ()
    is_shared = False
    """In PyTorch it would share its memory with another tensor, as a view or a detached tensor does."""

    def __init__(self, record: Record, line: int, dtype: torch.dtype) -> None:
        self.record = record
        self.line = line
        self.dtype = dtype

    def copy(self) -> Symbol:
        return self.record.under_grad_mode(Symbol(self.record, self.line, self.dtype))

    def assign(self, value: Any) -> Symbol:
        """Changes the symbol in place, so that every name for it sees the change, as for a tensor."""
        if not isinstance(value, Symbol) or not torch.can_cast(value.dtype, self.dtype):
            raise Uncompilable(f"an operation in place on {self.dtype} whose result does not fit it")
        if self.is_shared or self.record.is_without_autograd():
            raise Uncompilable("an operation in place on a view, on a detached tensor or under no_grad")
        self.line = self.record.cast(value, self.dtype).line
        return self


class Row(_Traced):
    """A few scalars along one dimension, as `table[head]` of a matrix is."""

    dtype: torch.dtype

    def elements(self) -> list[Symbol]:
        raise NotImplementedError


class ComputedRow(Row):
    def __init__(self, record: Record, elements: list[Symbol]) -> None:
        self.record = record
        self.shape = (len(elements),)
        self.dtype = elements[0].dtype
        self._elements = elements

    def elements(self) -> list[Symbol]:
        return self._elements


class CapturedRow(Row):
    """A captured tensor with only its first dimensions indexed. With several left, it can only be indexed further."""

    def __init__(self, record: Record, tensor: Tensor, indices: tuple[Symbol, ...]) -> None:
        self.record = record
        self.shape = tuple(tensor.shape[len(indices) :])
        self.dtype = tensor.dtype
        self.tensor = tensor
        self.indices = tuple(index.copy() for index in indices)  # the originals may still change in place

    def elements(self) -> list[Symbol]:
        if len(self.shape) != 1 or not 0 < self.shape[0] <= LONGEST_ROW:
            raise Uncompilable(f"a part of a tensor that is no row of 1 to {LONGEST_ROW} elements")
        record = self.record
        places = (record.constant(place, torch.int64) for place in range(self.shape[0]))
        return [record.load(self.tensor, (*self.indices, place)) for place in places]
