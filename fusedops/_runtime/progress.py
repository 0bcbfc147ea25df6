"""A progress bar on standard error, for the command-line tools."""

from __future__ import annotations

import sys

_WIDTH = 30


def show(done: int, total: int) -> None:
    bar = "#" * (_WIDTH * done // total)
    print(f"\r[{bar:<{_WIDTH}}] {done}/{total}", end="\n" * (done == total), file=sys.stderr, flush=True)
