"""Tells the user why a first call stood still."""

from __future__ import annotations

import sys

_SLOW_SECONDS = 2.0
_said = False


def note(kernel: str, seconds: float) -> None:
    """Prints one line in a process, after the first slow compile."""
    global _said
    if seconds > _SLOW_SECONDS and not _said:
        _said = True
        print(f"fusedops: compiling {kernel} took {seconds:.1f} s. Later runs find it on disk.", file=sys.stderr)
