"""Compiled kernels on disk, safe to share between processes.

An entry is the SHA-256 of a cubin followed by the cubin. It is written under a temporary name and
renamed, and anything that fails its checksum counts as absent. No failure here reaches the caller:
a folder that cannot be written only means compiling again in the next process.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
import uuid
from pathlib import Path

MAX_BYTES = 256 << 20
_ABANDONED_AFTER_SECONDS = 3600
_CHECKSUM_BYTES = hashlib.sha256().digest_size

SHIPPED = Path(__file__).parent.parent / "_cubins"
"""Entries that were compiled into the wheel, if any."""


def folder() -> Path:
    if chosen := os.environ.get("FUSEDOPS_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    return Path(base, "fusedops")


def read(key: str) -> bytes | None:
    for path in (folder() / f"{key}.fusedops-cubin", SHIPPED / f"{key}.fusedops-cubin"):
        try:
            entry = path.read_bytes()
        except OSError:
            continue
        checksum, cubin = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if hashlib.sha256(cubin).digest() == checksum:
            with contextlib.suppress(OSError):
                os.utime(path)
            return cubin
    return None


def write(key: str, cubin: bytes) -> None:
    where = folder()
    partial = where / f"{uuid.uuid4().hex}.fusedops-partial"
    with contextlib.suppress(OSError):
        where.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(hashlib.sha256(cubin).digest() + cubin)
            partial.replace(where / f"{key}.fusedops-cubin")
        finally:
            partial.unlink(missing_ok=True)
        _evict(where)


def _evict(where: Path) -> None:
    """Removes what killed writers left, and the least recently used entries beyond the size bound."""
    entries = []
    for path in where.glob("*.fusedops-*"):
        with contextlib.suppress(OSError):
            status = path.stat()
            if path.suffix == ".fusedops-cubin":
                entries.append((status.st_mtime, status.st_size, path))
            elif time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS:
                path.unlink()
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)
