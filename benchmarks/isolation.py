"""Runs untried kernels in a child process, which is replaced if one hangs or faults."""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

Job = tuple[Any, Any]
"""A case, and a candidate to run on it."""
Work = Callable[[list[Job]], Iterator[None]]
"""Does the jobs in order, and yields after each."""


def _serve(work: Work, jobs: list[Job], report: Connection) -> None:
    report.send(None)
    for _ in work(jobs):
        report.send(None)


def run(work: Work, jobs: list[Job], patience: float = 20, restarts: int = 3) -> None:
    """A candidate that takes more than `patience` seconds, or ends its process, loses its other jobs too."""
    context = multiprocessing.get_context("spawn")
    for _ in range(restarts + 1):
        progress, report = context.Pipe(duplex=False)
        child = context.Process(target=_serve, args=(work, jobs, report))
        child.start()
        report.close()
        with contextlib.suppress(EOFError):
            progress.recv()  # its imports do not count
            while jobs and progress.poll(patience):
                progress.recv()
                jobs = jobs[1:]
        child.kill()
        child.join()
        if jobs:
            print(f"  {jobs[0][1]}: HUNG OR FAULTED on {jobs[0][0]}", flush=True)
            jobs = [job for job in jobs if job[1] != jobs[0][1]]
        if not jobs:
            return
    print(f"{len(jobs)} jobs were not run")
