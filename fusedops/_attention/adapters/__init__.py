"""Steps that turn a call which a kernel cannot take into one that it can, and its results back.

Each is chosen when the plan is made. A call that needs none pays for none.
"""

from .base import Adapter, adapted_backward, adapted_forward, compact
from .modifiers import ApplySinks, ClearUnseenKeys, LSEGradient
from .sequences import GatherPages, ZeroLeftoverRows
from .shapes import Align, PadHeads, RepeatForGradientPerHead, RepeatKVHeads, TrimUnseenKeys

__all__ = [
    "Adapter",
    "Align",
    "ApplySinks",
    "ClearUnseenKeys",
    "GatherPages",
    "LSEGradient",
    "PadHeads",
    "RepeatForGradientPerHead",
    "RepeatKVHeads",
    "TrimUnseenKeys",
    "ZeroLeftoverRows",
    "adapted_backward",
    "adapted_forward",
    "compact",
]
