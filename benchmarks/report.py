"""Rewrites the generated tables of the docs, from the saved rows and the code: `python -m benchmarks.report`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from . import floors, reference, results
from .results import Row

PAGES = [
    Path(__file__).parent.parent / name
    for name in ("docs/performance.md", "docs/backends.md", "docs/api.md", "README.md")
]
_SUMMARISED = (
    "models",
    "compiled",
    "diffusers",
    "long",
    "sharp",
    "busy",
    "vision",
    "packed",
    "sweep",
    "varied",
    "deterministic",
    "host",
    "fresh",
    "interfaces",
    "kvcache",
    "cpu",
    "extras",
    "modifiers",
    "triton-long",
    "triton-vision",
    "flex",
    "flex-more",
    "decode",
    "latent",
    "fp8",
    "eight-bits",
    "sparse24",
    "fused",
    "frozen",
    "indexing",
    "scatter",
)
_WITHOUT_FLOORS = ("sweep", "varied", "flex-more")
"""Of the other suites, the summary shows only the parts that have a floor."""


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines))


def _summary() -> str:
    lines = []
    for suite in _SUMMARISED:
        for each in floors.summaries(suite, results.load(suite)[1]):
            floor = ""
            if each.floor is None and suite not in _WITHOUT_FLOORS:
                continue
            if each.floor is not None:
                worst = f" ({each.floor[1]:.2f})" if each.floor[1] else ""
                floor = f"{each.floor[0]:.2f}{worst}{'' if each.met else ', **missed**'}"
            automatic = "" if each.worst_automatic is None else f"{each.worst_automatic:.2f}"
            lines.append((f"{suite}, {each.direction}", f"{each.mean:.2f}", f"{each.worst:.2f}", floor, automatic))
    return _table(("Suite", "Geometric mean", "Worst row", "Floor (worst row)", "Worst with default dispatch"), lines)


def _headline() -> str:
    titles = {
        "long": "1k to 16k tokens",
        "vision": "vision models",
        "packed": "packed sequences and windows",
        "extras": "a bias, dropout or float32",
        "flex": "any mask, against PyTorch's FlexAttention",
    }
    lines = (
        [
            title,
            *(
                f"{each.mean:.2f} ({each.worst:.2f})"
                for each in floors.summaries(suite, results.load(suite)[1])
                if each.direction in ("forward", "backward")
            ),
        ]
        for suite, title in titles.items()
    )
    return _table(("Shapes", "Forward", "Backward"), lines)


def _models_headline() -> str:
    rows = [row for suite in ("models", "compiled", "diffusers") for row in results.load(suite)[1]]
    lines = ((row.case, f"{row.ours / 1e3:.0f}", f"{row.us['sdpa'] / row.ours:.2f}") for row in rows)
    return _table(("Step", "Milliseconds", "Against `sdpa`"), lines)


def _by_column(row: Row) -> dict[str, str]:
    own = next(name for name in results.OURS if name in row.us)
    return {
        "fusedops" if name == own else name: f"{us:.0f}" for name, us in row.us.items() if name == own or name != "auto"
    }


def _suite(suite: str, *directions: str) -> str:
    facts, rows = results.load(suite)
    rows = [row for row in rows if not directions or row.direction.split()[0] in directions]
    cases: dict[str, list[Row]] = {}
    for row in rows:
        cases.setdefault(row.case, []).append(row)
    named = {id(row): _by_column(row) for row in rows}
    names = list(dict.fromkeys(name for each in named.values() for name in each))

    def cells(case: str, pair: list[Row]) -> list[str]:
        columns = [[named[id(row)].get(name, "-") for row in pair] for name in names]
        columns.append([f"{row.best_peer / row.ours:.2f}" if row.best_peer else "-" for row in pair])
        columns += [[f"{row.flops / row.ours / 1e6:.0f}" for row in pair]] * bool(rows[0].flops)
        return [case, *(" / ".join(column) for column in columns)]

    header = [
        "Case",
        *names,
        "Ratio",
        *["TFLOP/s"] * bool(rows[0].flops),
    ]
    versions = ", ".join(
        f"{name} {facts[name]}" for name in ("torch", "cudnn", "xformers", "commit") if facts.get(name)
    )
    title = f"The rows of <code>{suite}</code>{': ' * bool(directions)}{', '.join(directions)}"
    source = f"`python -m benchmarks {suite}` on {facts['device']}; {versions}."
    table = _table(header, (cells(*item) for item in cases.items()))
    return f"<details><summary>{title}</summary>\n\n{source}\n\n{table}\n\n</details>"


_OVERVIEWS = {"summary": _summary, "headline": _headline, "models-headline": _models_headline}


def render(page: str) -> str:
    """Fills each `<!-- NAME -->` ... `<!-- end -->` block with its table.

    Words after a suite's name select its rows by direction.
    """

    def fill(block: re.Match[str]) -> str:
        name, *words = block[1].split()
        if name in ("support", "names"):
            header, *lines = getattr(reference, name)(*words)
            table = _table(header, lines)
        elif name in _OVERVIEWS:
            table = _OVERVIEWS[name]()
        else:
            table = _suite(name, *words)
        return f"<!-- {block[1]} -->\n\n{table}\n\n<!-- end -->"

    return re.sub(r"<!-- ([\w .-]+?) -->.*?<!-- end -->", fill, page, flags=re.DOTALL)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(render(page.read_text()))
