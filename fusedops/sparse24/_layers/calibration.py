"""Runs a model over batches to show its linear layers' inputs, one block of layers after another."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._runtime.torch_private import pytree
from . import operands

Observer = Callable[[str, Tensor], None]
"""It gets a layer's name, and its input as float32 rows of real tokens."""
_ROUNDING = 1e-4
"""Two runs of a model may differ by this much, where its kernels sum in any order."""


class _Enough(Exception):
    """This ends a forward pass once the block in question has run."""


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _real_rows(x: Tensor, real_tokens: Tensor | None) -> Tensor:
    if x.is_nested:
        x = torch.cat([operands.as_rows(part) for part in x.unbind()])
    if real_tokens is not None and x.shape[:-1] in (real_tokens.shape, (real_tokens.numel(),)):
        return operands.as_rows(x)[real_tokens.flatten().to(x.device)]
    return operands.as_rows(x)


def _stop(*_: Any) -> None:
    raise _Enough


def observe(
    model: nn.Module, batch: Any, layers: Mapping[str, nn.Module], observer: Observer, last: nn.Module | None = None
) -> None:
    """Runs one batch, or only up to the end of `last`. A transformers model keeps no cache of keys meanwhile."""
    keywords = dict(batch) if isinstance(batch, Mapping) else {}
    arguments = () if isinstance(batch, Mapping) else tuple(batch) if isinstance(batch, (tuple, list)) else (batch,)
    if len(arguments) < 2 and "use_cache" in inspect.signature(model.forward).parameters:
        keywords.setdefault("use_cache", False)
    mask = keywords.get("attention_mask")
    real_tokens = mask != 0 if isinstance(mask, Tensor) and mask.dim() == 2 else None

    def hook(name: str, layer: nn.Module, given: tuple[Any, ...], named: dict[str, Any], out: Any) -> None:
        (x,) = (*given, *named.values())
        if len(rows := _real_rows(x, real_tokens)):
            with torch.autocast(rows.device.type, enabled=False):
                observer(name, rows.float())

    with contextlib.ExitStack() as hooks, contextlib.suppress(_Enough):
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(functools.partial(hook, name), with_kwargs=True))
        if last is not None:
            hooks.enter_context(last.register_forward_hook(_stop))
        model(*arguments, **keywords)


def block_of(name: str, modules: Mapping[str, nn.Module]) -> str:
    """A layer's block is its outermost ancestor that has siblings of its own class in a list, or else the layer."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        parent, own = modules[".".join(parts[: depth - 1])], ".".join(parts[:depth])
        is_listed = isinstance(parent, (nn.ModuleList, nn.Sequential, nn.ModuleDict))
        if is_listed and sum(type(child) is type(modules[own]) for child in parent.children()) > 1:
            return own
    return name


def _copied(results: Any) -> Any:
    return pytree.tree_map_only(Tensor, torch.clone, results)


@contextlib.contextmanager
def _answering(block: nn.Module, answer: Callable[[], Any]) -> Iterator[None]:
    own = vars(block).get("forward")
    block.forward = lambda *_, **__: answer()  # type: ignore[method-assign]
    try:
        yield
    finally:
        del block.forward
        if own is not None:
            block.forward = own  # type: ignore[method-assign]


class BlockByBlock:
    """Shows each block the inputs that the blocks before it give by then, without running them all again.

    In most models each block feeds only the next. So the finished ones are skipped, and answer with what the last of
    them gave for the batch. That keeps one activation for each batch. The first batch also runs in full, as a check.
    """

    def __init__(self, model: nn.Module, batches: Sequence[Any], blocks_called_once: set[nn.Module]) -> None:
        self._model, self._batches, self._called_once = model, batches, blocks_called_once
        self._skipped: list[nn.Module] = []
        self._answers: dict[int, Any] = {}
        self._previous: nn.Module | None = None

    def _run(
        self, number: int, block: nn.Module, layers: Mapping[str, nn.Module], observer: Observer, skips: bool
    ) -> Any:
        """Returns what the previous block gave, if it ran."""
        given: list[Any] = []
        with contextlib.ExitStack() as changes:
            if skips and self._skipped:
                answer = _copied(self._answers[number])
                for skipped in self._skipped:
                    changes.enter_context(_answering(skipped, lambda: answer))
            if self._previous is not None:
                changes.enter_context(
                    self._previous.register_forward_hook(lambda _, __, out: given.append(_copied(out)))
                )
            last = block if block in self._called_once else None
            observe(self._model, self._batches[number], layers, observer, last)
        return given[0] if given else None

    def _skipping_is_exact(self, block: nn.Module, layers: Mapping[str, nn.Module]) -> bool:
        def fingerprints(skips: bool) -> list[Tensor]:
            found: list[Tensor] = []
            self._run(0, block, layers, lambda _, rows: found.append(rows.square().sum(0)), skips)
            return found

        wanted = fingerprints(skips=False)
        try:
            got = fingerprints(skips=True)
        except Exception:  # a skipped block gave something else, which the model cannot use
            return False
        if not wanted or [x.shape for x in got] != [x.shape for x in wanted]:
            return False
        return all((x - y).norm() <= _ROUNDING * y.norm() for x, y in zip(got, wanted, strict=True))

    def show(self, block: nn.Module, layers: Mapping[str, nn.Module], observer: Observer) -> None:
        """Runs all batches through `block`, which has the `layers`. Blocks must come in the order of their calls."""
        if self._skipped and not self._skipping_is_exact(block, layers):
            self._skipped = []
        for number in range(len(self._batches)):
            self._answers[number] = self._run(number, block, layers, observer, skips=True)
        if self._previous is None or any(answer is None for answer in self._answers.values()):
            self._skipped = []
        else:
            self._skipped.append(self._previous)
        self._previous = block if block in self._called_once else None
