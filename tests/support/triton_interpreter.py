"""Mends and speeds up Triton's interpreter, which runs the kernels where there is no GPU."""

import dataclasses
import functools

import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter


def adapt():
    keep_broadcast_conditions_boolean()
    interpret_libdevice()
    patch_the_language_once_a_launch()
    keep_assertions()
    round_to_nearest_fp8()


def keep_broadcast_conditions_boolean():
    """Triton's interpreter broadcasts a comparison of two scalars as integers, which 3.9's refuses as a mask."""
    create_splat = interpreter.InterpreterBuilder.create_splat

    def splat(builder, result_type, scalar):
        handle = create_splat(builder, result_type, scalar)
        if scalar.data.dtype == bool:
            handle.data = handle.data.astype(bool)
        return handle

    interpreter.InterpreterBuilder.create_splat = splat


def interpret_libdevice():
    """Triton's interpreter has none, so PyTorch's functions stand in."""

    def interpreted(function):
        def call(*operands):
            result = function(*(torch.tensor(x.handle.data) for x in operands)).numpy()
            return tl.tensor(interpreter.TensorHandle(result, operands[0].handle.dtype), operands[0].type)

        return call

    names = "exp exp2 expm1 log log2 log10 log1p sin cos atan tanh erf floor ceil trunc pow fmod".split()  # noqa: SIM905
    for name in names:
        setattr(libdevice, name, interpreted(getattr(torch, name)))
    libdevice.rint = interpreted(torch.round)


def patch_the_language_once_a_launch():
    """The interpreter does so at every call of a device function, which takes half of its time."""
    patch = interpreter._patch_lang = functools.cache(interpreter._patch_lang)
    launch = interpreter.GridExecutor.__call__

    def launch_afresh(executor, *arguments, **keywords):
        patch.cache_clear()
        return launch(executor, *arguments, **keywords)

    interpreter.GridExecutor.__call__ = launch_afresh


def keep_assertions():
    """The interpreter heeds `device_assert` only in debug mode. Its checks of every integer operation stay off."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)


def round_to_nearest_fp8():
    """The interpreter's own conversion loses the carry into the exponent, and mishandles subnormal numbers."""
    convert = interpreter.InterpreterBuilder.create_fp_to_fp

    def converted(builder, source, result_type, rounding):
        if result_type.scalar != tl.float8e4nv:
            return convert(builder, source, result_type, rounding)
        codes = torch.tensor(source.data).clamp(-448, 448).to(torch.float8_e4m3fn)
        return interpreter.TensorHandle(codes.view(torch.uint8).numpy(), tl.float8e4nv)

    interpreter.InterpreterBuilder.create_fp_to_fp = converted
