"""Rewrites the tables of docs/performance.md and the README from the saved rows: `python -m benchmarks.report`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from . import floors, results
from .results import Row

PAGES = [Path(__file__).parent.parent / name for name in ("docs/performance.md", "README.md")]
_SUMMARISED = ("long", "vision", "packed", "sweep", "varied", "deterministic", "host", "cpu", "sparse24", "indexing")


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines))


def _summary() -> str:
    lines = []
    for suite in _SUMMARISED:
        for each in floors.summaries(suite, results.load(suite)[1]):
            floor = ""
            if each.floor is not None:
                worst = f" ({each.floor[1]:.2f})" if each.floor[1] else ""
                floor = f"{each.floor[0]:.2f}{worst}{'' if each.met else ', **missed**'}"
            automatic = "" if each.worst_automatic is None else f"{each.worst_automatic:.2f}"
            lines.append((f"{suite}, {each.direction}", f"{each.mean:.2f}", f"{each.worst:.2f}", floor, automatic))
    return _table(("Suite", "Geometric mean", "Worst row", "Floor (worst row)", "Worst with default dispatch"), lines)


def _headline() -> str:
    titles = {"long": "1k to 16k tokens", "vision": "vision models", "packed": "packed sequences and windows"}
    lines = (
        [title, *(f"{each.mean:.2f} ({each.worst:.2f})" for each in floors.summaries(suite, results.load(suite)[1]))]
        for suite, title in titles.items()
    )
    return _table(("Shapes", "Forward", "Backward"), lines)


def _suite(suite: str, *directions: str) -> str:
    facts, rows = results.load(suite)
    rows = [row for row in rows if not directions or row.direction.split()[0] in directions]
    cases: dict[str, list[Row]] = {}
    for row in rows:
        cases.setdefault(row.case, []).append(row)
    names = list(dict.fromkeys(name for row in rows for name in row.us if name != "auto" or "hopper" not in row.us))

    def cells(case: str, pair: list[Row]) -> list[str]:
        columns = [[f"{row.us[name]:.0f}" if name in row.us else "-" for row in pair] for name in names]
        columns.append([f"{row.best_peer / row.ours:.2f}" if row.best_peer else "-" for row in pair])
        columns += [[f"{row.flops / row.ours / 1e6:.0f}" for row in pair]] * bool(rows[0].flops)
        return [case, *(" / ".join(column) for column in columns)]

    header = [
        "Case",
        *("fusedops" if name in results.OURS[:-1] else name for name in names),
        "Ratio",
        *["TFLOP/s"] * bool(rows[0].flops),
    ]
    versions = ", ".join(
        f"{name} {facts[name]}" for name in ("torch", "cudnn", "xformers", "commit") if facts.get(name)
    )
    return f"`python -m benchmarks {suite}` on {facts['device']}; {versions}.\n\n" + _table(
        header, (cells(*item) for item in cases.items())
    )


def render(page: str) -> str:
    """Fills each `<!-- NAME -->` ... `<!-- end -->` block with the summary, or a suite's table.

    Words after a suite's name select its rows by direction.
    """

    def fill(block: re.Match[str]) -> str:
        special = {"summary": _summary, "headline": _headline}.get(block[1])
        return f"<!-- {block[1]} -->\n\n{special() if special else _suite(*block[1].split())}\n\n<!-- end -->"

    return re.sub(r"<!-- ([\w -]+?) -->.*?<!-- end -->", fill, page, flags=re.DOTALL)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(render(page.read_text()))
