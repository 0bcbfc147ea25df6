"""The order of backends that `python -m fusedops.calibrate` found for a card, and its file.

The file is JSON: `{"format": 1, "card": ..., "versions": {...}, "findings": {"<regime> <pass>": {"order": [...],
"wrong": [...]}}}`. Its name has a digest of the card and one of the versions, so environments can share a folder.
"""

from __future__ import annotations

import functools
import hashlib
import json
import uuid
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from ..._runtime import cubin_cache
from ..._runtime.device import Device
from ..._runtime.settings import BACKEND_NAMES
from ..call import HALF
from ..mask import MOST_DECODED_QUERIES
from ..problem import Problem

_MOST_SHORT = 512
_FORMAT = 1
_FILE_NAME = "calibration"
_PACKAGES = ("fusedops", "torch", "triton", "flash-attn", "flash-attn-3", "flash-attn-4", "xformers", "mslk")


class Finding(NamedTuple):
    order: tuple[str, ...]
    """The backends that gave the right result, fastest first."""
    wrong: tuple[str, ...] = ()

    def applied_to(self, usual: tuple[str, ...]) -> tuple[str, ...]:
        """The measured backends trade places. The others keep theirs, and those that were wrong drop out."""
        names = [name for name in usual if name not in self.wrong or name == "torch"]
        measured = (name for name in self.order if name in names)
        return tuple(next(measured) if name in self.order else name for name in names)


def regime(problem: Problem) -> str | None:
    """The class of calls that one measurement stands for. Other calls keep the usual order."""
    if problem.deterministic or problem.head_dim > 128 or not problem.modifiers.has_only("bias"):
        return None
    if problem.dtype not in HALF:
        return "float32" if problem.dtype == torch.float32 and not problem.allow_tf32 else None
    if problem.is_quantized:
        return None
    if problem.max_q_len <= MOST_DECODED_QUERIES:
        return "decoding"
    if problem.bias is not None:
        return "bias"
    if problem.packing is not None:
        return "packed"
    length = "short" if min(problem.q_len, problem.kv_len) <= _MOST_SHORT else "long"
    return f"{length}-{64 if problem.head_dim <= 64 else 128}"


def key(regime: str, backward: bool) -> str:
    return f"{regime} {'backward' if backward else 'forward'}"


def _versions(device: Device) -> dict[str, str]:
    import importlib.metadata

    found = {name: list(importlib.metadata.distributions(name=name)) for name in _PACKAGES}
    return {name: copies[0].version for name, copies in found.items() if copies} | {"cudnn": str(device.cudnn)}


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def _prefix(device: Device) -> str:
    return f"{_FILE_NAME}-{_digest((device.name, device.arch, device.multiprocessors))}"


def path(device: Device) -> Path:
    return cubin_cache.folder() / f"{_prefix(device)}-{_digest(_versions(device))}.json"


def save(device: Device, findings: Mapping[str, Finding]) -> Path:
    target = path(device)
    stored = {name: finding._asdict() for name, finding in findings.items()}
    text = json.dumps({"format": _FORMAT, "card": str(device), "versions": _versions(device), "findings": stored})
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{uuid.uuid4().hex}.fusedops-partial")
    partial.write_text(text)
    partial.replace(target)
    load.cache_clear()
    return target


def _parse(text: str) -> dict[str, Finding]:
    stored = json.loads(text)
    if stored["format"] != _FORMAT:
        raise ValueError(f"it has format {stored['format']}")
    findings = {name: Finding(tuple(x["order"]), tuple(x["wrong"])) for name, x in stored["findings"].items()}
    for finding in findings.values():
        names = finding.order + finding.wrong
        if len(set(names) & set(BACKEND_NAMES["fmha"])) != len(names):
            raise ValueError(f"it names the backends {names}")
    return findings


@functools.cache
def load(device: Device) -> dict[str, Finding]:
    """Empty if the card has not been calibrated."""
    if device.kind not in ("cuda", "rocm") or not any(cubin_cache.folder().glob(f"{_prefix(device)}-*.json")):
        return {}
    try:
        return _parse(path(device).read_text())
    except FileNotFoundError:
        cause = "was made with other versions"
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"is damaged ({type(error).__name__}: {error})"
    advice = "run `python -m fusedops.calibrate` again"
    where = f"the calibration of {device} in {cubin_cache.folder()}"
    warnings.warn(f"fusedops: {where} {cause}, and is ignored; {advice}", RuntimeWarning, stacklevel=1)
    return {}


def finding_for(problem: Problem, backward: bool) -> Finding | None:
    findings = load(problem.device)
    name = regime(problem) if findings else None
    if name is None or (finding := findings.get(key(name, backward))) is None:
        return None
    if problem.dropout and (other := findings.get(key(name, not backward))):  # one backend runs both passes
        return finding._replace(wrong=finding.wrong + other.wrong)
    return finding
