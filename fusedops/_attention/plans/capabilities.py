"""What a backend takes, as data. The same records give dispatch its reasons and the tests their cases."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from ..._runtime.device import Device
from ..call import Backward, Forward, Kernel
from ..mask import GAPPY, PACKED, PADDED, PAGED, PAGED_GAPPY
from ..problem import Problem


class Feature(enum.Enum):
    CAUSAL = "a causal mask"
    BOTTOM_RIGHT = "bottom-right alignment with unequal lengths"
    WINDOW = "a sliding window"
    PACKED = "packed sequences"
    PADDED = "a padded cache"
    GAPPY = "a gappy cache"
    PAGED = "a paged cache"
    BIAS = "a tensor bias"
    BIAS_GRADIENT = "a gradient for the bias"
    DROPOUT = "dropout"
    SHARDED_DROPOUT = "dropout on a sharded `DTensor`"
    SOFTCAP = "softcap"
    ALIBI = "ALiBi"
    SINKS = "sinks"
    FUNCTIONS = "a score function or a block mask"
    VALUE_DIM = "a value size that differs from the key size"
    DETERMINISM = "deterministic mode"
    EXTREMES = "a scale of zero or less, or dropout of 1"


_KEY_LAYOUTS = {
    PACKED: Feature.PACKED,
    PADDED: Feature.PADDED,
    GAPPY: Feature.GAPPY,
    PAGED: Feature.PAGED,
    PAGED_GAPPY: Feature.PAGED,
}


def needed_features(problem: Problem, backward: bool) -> list[Feature]:
    band, bias = problem.band, problem.bias
    needs = {
        Feature.CAUSAL: band.right == 0,
        Feature.BOTTOM_RIGHT: band.bottom_right,
        Feature.WINDOW: band.left is not None or bool(band.right),
        **{Feature[name]: present for name, present in problem.modifiers.features().items()},
        Feature.BIAS_GRADIENT: backward and bias is not None and bias.needs_gradient,
        Feature.DROPOUT: problem.dropout > 0,
        Feature.SHARDED_DROPOUT: problem.dropout_shard > 0,
        Feature.VALUE_DIM: problem.value_dim != problem.head_dim,
        Feature.DETERMINISM: backward and problem.deterministic,
        # Fused kernels take the maximum before they scale, and keep the scale in float32.
        Feature.EXTREMES: not 1e-30 < problem.scale < 1e30 or problem.dropout == 1,
    }
    if problem.packing is not None:
        needs[_KEY_LAYOUTS[problem.packing.layout]] = True
    return [feature for feature, needed in needs.items() if needed]


Rule = Callable[[Problem], str | None]
"""A limit that fits no field: returns a reason that a user can act on, or None."""


@dataclass(frozen=True)
class Capabilities:
    features: frozenset[Feature] = frozenset(Feature)
    dtypes: tuple[torch.dtype, ...] | None = None
    max_head_dim: int | None = None
    rules: tuple[Rule, ...] = ()

    def declared_objections(self, problem: Problem, backward: bool) -> list[str]:
        """These do not depend on lengths or strides."""
        reasons = [f"does not take {f.value}" for f in needed_features(problem, backward) if f not in self.features]
        if self.dtypes is not None and problem.dtype not in self.dtypes:
            reasons.append(f"takes {' or '.join(map(str, self.dtypes))}, not {problem.dtype}")
        if self.max_head_dim is not None:
            for size in {problem.head_dim, problem.value_dim}:
                if not 0 < size <= self.max_head_dim:
                    reasons.append(f"takes head sizes from 1 to {self.max_head_dim}, not {size}")
        return reasons

    def broken_rules(self, problem: Problem) -> list[str]:
        return [reason for rule in self.rules if (reason := rule(problem))]

    def objections(self, problem: Problem, backward: bool) -> list[str]:
        return self.declared_objections(problem, backward) + self.broken_rules(problem)


@dataclass(frozen=True)
class Backend:
    name: str
    forward: Capabilities
    backward: Capabilities
    plan_forward: Callable[[Problem], Kernel[Forward]]
    plan_backward: Callable[[Problem], Kernel[Backward]]
    archs: tuple[int, int] | None = None
    """The lowest and highest NVIDIA compute capability; None runs on any device."""
    missing: Callable[[Device], str | None] = lambda device: None
    """What else it needs and does not find, such as a package."""
    takes_quantized: Callable[[Problem], bool] = lambda problem: False
    """Whether its forward pass reads these quantised inputs as they are. If not, it gets them dequantised."""
    checks_sequences: bool = False
    """Whether its kernels stop at bad offsets, lengths and pages. If not, a check runs before them."""
    extension: Backend | None = None
    """An optional package that serves, under the same name, calls that this cannot."""
    for_latent: Backend | None = None
    """Its forward pass of latent attention. Without one, it gets whole keys."""
    for_lists: Backend | None = None
    """Its passes over lists of keys. Without them, it declines such a call."""

    def extended_by(self, extension: Backend) -> Backend:
        """Only the extension may read quantised inputs."""
        return replace(self, extension=extension, takes_quantized=extension.takes_quantized)

    def unavailable(self, device: Device) -> str | None:
        if self.archs is None or (device.kind == "cuda" and self.archs[0] <= device.arch <= self.archs[1]):
            return self.missing(device)
        cards = " to ".join(f"sm{arch}" for arch in dict.fromkeys(self.archs))
        return f"needs an NVIDIA GPU ({cards}), not {device}"

    def capabilities(self, backward: bool) -> Capabilities:
        return self.backward if backward else self.forward

    def _own_objections(self, problem: Problem, backward: bool) -> list[str]:
        return self.capabilities(backward).objections(problem, backward)

    def objections(self, problem: Problem, backward: bool) -> list[str]:
        if reason := self.unavailable(problem.device):
            return [reason]
        reasons = self._own_objections(problem, backward)
        if reasons and self.extension is not None and not self.extension._own_objections(problem, backward):
            absent = self.extension.unavailable(problem.device)
            return [*reasons, f"an extension would, but {absent}"] if absent else []
        return reasons

    def serving(self, problem: Problem, backward: bool) -> Backend:
        if problem.lists is not None and self.for_lists is not None:
            return self.for_lists
        return self.extension if self.extension is not None and self._own_objections(problem, backward) else self
