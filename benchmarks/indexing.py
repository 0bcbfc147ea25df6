"""GPU time of the indexing operators, in fp16 with random unique indices, beside xFormers and plain PyTorch.

The layers are timed beside their `torch` backend.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import fusedops

from . import peers
from .results import Row
from .timing import Call, device_us, host_us

_PLAIN = SimpleNamespace(
    scaled_index_add=lambda x, index, source, scaling: x.index_add_(
        0, index, source if scaling is None else source * scaling
    ),
    index_select_cat=lambda sources, indices: torch.cat(
        [x[index].flatten() for x, index in zip(sources, indices, strict=True)]
    ),
)


def _randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float16, device="cuda")


def _kept(rows: int) -> Tensor:
    return torch.randperm(rows, device="cuda")[: int(0.6 * rows)]


def _compare(
    title: str, tensors: Sequence[Tensor], run: Callable[..., Tensor], first_is_changed: bool
) -> Iterator[Row]:
    libraries = {"plain PyTorch": _PLAIN, "triton": fusedops} | (
        {"xFormers": peers.xformers()} if peers.xformers() else {}
    )
    forward: dict[str, Call] = {}
    backward: dict[str, Call] = {}
    results: list[Sequence[Tensor]] = []
    with fusedops.backend("triton"):
        for name, library in libraries.items():
            forward[name] = functools.partial(run, library, *(x.clone() for x in tensors))
            forward[name]()
            leaves = [x.clone().requires_grad_(i > 0 or not first_is_changed) for i, x in enumerate(tensors)]
            out = run(library, *leaves)
            d_out = torch.randn(
                out.shape, generator=torch.Generator("cuda").manual_seed(0), dtype=out.dtype, device="cuda"
            )
            call = functools.partial(torch.autograd.grad, out, leaves[first_is_changed:], d_out, retain_graph=True)
            backward[name] = call
            results.append([out.detach(), *call()])
            for got, want in zip(results[-1], results[0], strict=True):
                if not (got - want).float().norm() < 5e-3 * want.float().norm():
                    raise AssertionError(f"{name} is wrong on {title}")
        rows = [
            Row("both", f"{title}, {way}", device_us(calls))
            for way, calls in (("forward", forward), ("backward", backward))
        ]
        yield from (*rows, Row("host", f"{title}, host time", host_us(forward, rounds=5)))


def rows() -> Iterator[Row]:
    for count, height, width, scaled in (
        (48, 257, 1536, True),
        (48, 1, 394752, False),
        (192, 50, 1536, False),
        (12336, 1, 1536, False),
    ):
        index = _kept(count)

        def add(
            library: Any, x: Tensor, source: Tensor, scaling: Tensor | None = None, index: Tensor = index
        ) -> Tensor:
            return library.scaled_index_add(x, index, source, scaling)

        tensors = [_randn(count, height, width), _randn(len(index), height, width), *[_randn(width)] * scaled]
        yield from _compare(
            f"scaled_index_add {len(index)}/{count}x{height}x{width}{' scaled' * scaled}", tensors, add, True
        )

    sources = [_randn(48 * 257, 1536), _randn(50 * 192, 1536)]
    indices = [_kept(len(source)) for source in sources]
    yield from _compare(
        "index_select_cat 48x257+50x192 D1536", sources, lambda library, *x: library.index_select_cat(x, indices), False
    )


def scatter_rows() -> Iterator[Row]:
    """Long indices with repeats: uniform, or with each row half as likely as the one before."""
    for length, count, width, skewed in (
        (65536, 16384, 2048, False),
        (100_000, 100_000, 64, False),
        (100_000, 10, 64, False),
        (1_000_000, 1_000_000, 64, False),
        (1_000_000, 50_000, 256, True),
        (10_000_000, 10_000_000, 64, False),
    ):
        index = torch.randint(count, (length,), device="cuda")
        if skewed:
            index = torch.empty(length, device="cuda").geometric_(0.5).long() - 1
        x, source = (torch.randn(size, 1, width, dtype=torch.bfloat16, device="cuda") for size in (count, length))
        exact = x.double().index_add_(0, index, source.double())
        if not (fusedops.scaled_index_add(x, index, source) - exact).norm() < 3e-3 * exact.norm():
            raise AssertionError(f"scaled_index_add is wrong for {length} indices into {count} rows")
        calls: dict[str, Call] = {
            "triton": functools.partial(fusedops.scaled_index_add, x, index, source),
            "index_add_": functools.partial(x.index_add_, 0, index, source),
        }
        yield Row("forward", f"{length} into {count}x{width}{', skewed' * skewed}", device_us(calls, rounds=2, count=3))


def _both_backends(case: str, call: Call) -> Row:
    def forced(name: str) -> Any:
        with fusedops.backend(name):
            return call()

    calls: dict[str, Call] = {"triton": lambda: forced("triton"), "torch backend": lambda: forced("torch")}
    torch.testing.assert_close(*(each() for each in calls.values()), atol=2e-2, rtol=2e-2)
    return Row("both", case, device_us(calls))


def layer_rows() -> Iterator[Row]:
    layer, x = fusedops.SwiGLU(1536, 4096).to("cuda", torch.float16), _randn(16384, 1536).requires_grad_()
    yield _both_backends("SwiGLU 16384x1536x4096, step", lambda: torch.autograd.grad(layer(x), x, x.detach()))
    for batch, tokens in ((32, 1), (4, 2048)):
        mask = fusedops.fmha.attn_bias.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(
            [tokens] * batch, 4096, [3000] * batch
        )
        new = [_randn(1, batch * tokens, heads, 128) for heads in (32, 8, 8)]
        caches = [_randn(1, batch * 4096, 8, 128) for _ in range(2)]
        arguments: list[Any] = [*new, *caches, mask]
        call = functools.partial(fusedops.rope_padded, *arguments)
        yield _both_backends(f"rope_padded {batch}x{tokens} heads 32/8 K128", call)
