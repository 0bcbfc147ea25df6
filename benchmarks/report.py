"""Rewrites the generated tables of the docs, from the saved rows and the code: `python -m benchmarks.report`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from . import floors, reference, results
from .results import Row

PAGES = [
    Path(__file__).parent.parent / name
    for name in ("benchmarks/README.md", "docs/performance.md", "docs/backends.md", "docs/api.md", "README.md")
]
_BEST_OF_THREE = "FlashAttention-3 and -2, cuDNN"
_FLEX = "PyTorch's compiled FlexAttention"
_PEERS = [
    ("1k to 16k tokens", _BEST_OF_THREE, "long", "forward", "backward"),
    ("Vision models", _BEST_OF_THREE, "vision", "forward", "backward"),
    ("Other lengths and shapes", _BEST_OF_THREE, "varied", "forward", "backward"),
    ("Packed sequences and windows", "FlashAttention-3 and -2", "packed", "forward", "backward"),
    ("A trained model's activations", "FlashAttention-3", "activations", "real"),
    ("Twice the usual spread", "FlashAttention-3", "activations", "doubled"),
    ("Sharp attention", "FlashAttention-3", "sharp", "forward"),
    ("Head sizes 384 and 512", "PyTorch's attention", "wide", "forward", "backward"),
    ("Training beside another stream's kernel", "FlashAttention-3, cuDNN, cuBLAS", "busy", "both"),
    ("A bias, dropout or float32", "cuDNN, FlashAttention-2, CUTLASS", "extras", "forward", "backward"),
    ("Mask functions", _FLEX, "flex", "forward", "backward"),
    ("Score functions", _FLEX, "flex", "score"),
    ("The `triton` backend, 1k to 16k tokens", "FlashAttention-2", "triton-long", "forward", "backward"),
    ("Decoding", f"{_BEST_OF_THREE}, xFormers", "decode", "full"),
    ("An engine's step: prompts beside decoding", "FlashAttention-3", "serving", "step"),
    ("Latent attention", "FlashMLA, FlashAttention-3", "latent", "forward"),
    ("Top-k latent attention, 64 or 128 heads", "FlashMLA", "top-k", "latent"),
    ("The same with 16 heads", "FlashMLA", "top-k", "few heads"),
    ("Selecting keys in bf16", "DeepGEMM's FP8 and `topk`", "top-k", "bf16 selection"),
    ("Selecting keys in FP8", "DeepGEMM's FP8 and `topk`", "top-k", "FP8 selection"),
    ("A step on a cache", "FlashAttention-3", "kvcache", "step"),
    ("The host time of that step", "FlashAttention-3", "kvcache", "host"),
    ("Attention in 8 bits", "cuDNN's FP8", "fp8", "forward"),
    ("The host time of a small call", "PyTorch, xFormers", "host", "forward", "both"),
    ("The host time of a new length", "FlashAttention-2, xFormers", "fresh", "host"),
    ("Attention on a CPU", "PyTorch", "cpu", "forward", "backward"),
    ("A step of another project's trainer", "its own default", "trainers", "step"),
    ("2:4 pruning", "xFormers", "sparse24", "prune"),
    ("A 2:4 product", "cuSPARSELt, after its search", "sparse24", "product"),
    ("Training a 2:4 MLP", "PyTorch's dense MLP", "fused", "weights"),
    ("The same with 2:4 activations, in tiles", "PyTorch's dense MLP", "fused", "activations"),
    ("The same with 2:4 activations, token by token", "PyTorch's dense MLP", "fused", "tokenwise"),
    ("A frozen 2:4 layer, up to 64 tokens", "PyTorch's dense layer", "frozen", "product"),
    ("Indexing, both passes", "xFormers", "indexing", "both"),
]
"""Each line has a title, what the ratio is taken against, a suite and its directions."""
_YARDSTICKS = [
    ("Softcap, ALiBi or sinks", "our kernel without them", "modifiers", "forward", "backward"),
    ("A causal mask function", "our built-in causal mask", "flex", "built-in"),
    ("A deterministic backward pass", "our usual one", "deterministic", "backward"),
    ("A paged cache", "our kernel on an unpaged one", "decode", "paged"),
    ("`eight_bits=True`, quantising included", "our 16-bit kernel", "eight-bits", "unmasked"),
    ("An FP8 cache, decoding", "our kernel on a 16-bit one", "serving-more", "FP8 decoding"),
    ("An FP8 cache, prompts beside steps", "our kernel on a 16-bit one", "serving-more", "FP8 mixed"),
    ("Prompts on pages of 1 and 16", "our forward kernel on the same keys", "serving-more", "pages"),
    ("Decoding with a bias, a mask or functions", "our plain decoding", "serving-more", "masked"),
    ("A step in deterministic mode", "our usual one", "serving-more", "deterministic"),
    ("Top-k attention at 8k and 16k tokens", "our causal kernel", "top-k", "short forward", "short backward"),
    ("Top-k attention at 128k tokens", "our causal kernel", "top-k", "longest forward", "longest backward"),
    ("Top-k decoding", "a copy of the listed rows", "top-k", "decoding"),
]
RANDOM_SUITES = {
    "random-dense": ("Dense", "FlashAttention-3"),
    "random-packed": ("Packed", "FlashAttention-3"),
    "random-cache": ("An engine's step", "FlashAttention-3"),
    "random-masked": ("With a mask tensor", "PyTorch's attention"),
    "random-features": ("Float16, dropout, unequal sizes", "PyTorch's attention"),
    "random-flex": ("With mask and score functions", _FLEX),
}
_HEADLINE_KERNELS = (
    ("Random dense calls, forward", "FlashAttention-3", "random-dense", "forward"),
    ("Random dense calls, backward", "FlashAttention-3", "random-dense", "backward"),
    ("A trained model's activations, forward", "FlashAttention-3", "activations", "real"),
    ("Random steps of a serving engine", "FlashAttention-3", "random-cache", "forward"),
    ("Random calls with a mask tensor, forward", "PyTorch's attention", "random-masked", "forward"),
)
_MODEL_SUITES = ("models", "compiled", "diffusers", "sage", "batching")
_HEADLINE_MODELS = (
    "Llama 1B, training, 8192 packed",
    "Llama 1B, training, 2x4096",
    "Gemma-3 1B, training, 2x4096",
    "ViT-L, training, 64 images",
    "Llama 1B, generate, 1x512",
)


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines))


def _summaries(suite: str) -> dict[str, floors.Summary]:
    return {each.direction: each for each in floors.summaries(suite, results.load(suite)[1])}


def _floors() -> str:
    lines = []
    for (suite, direction), (mean, worst) in floors.FLOORS.items():
        floor = f"{mean:.2f}" + (f" ({worst:.2f})" if worst else "")
        each = _summaries(suite)[direction]
        floor += "" if each.met else ", **missed**"
        automatic = "" if each.worst_automatic is None else f"{each.worst_automatic:.2f}"
        lines.append((f"{suite}, {direction}", f"{each.mean:.2f}", f"{each.worst:.2f}", floor, automatic))
    return _table(("Suite", "Geometric mean", "Worst row", "Floor (worst row)", "Worst with default dispatch"), lines)


def _card(suite: str) -> str:
    """Returns the short name of the device that the suite ran on."""
    device = results.load(suite)[0]["device"]
    return str(device.split()[1]) if device.startswith("NVIDIA") else "CPU"


def _command(suite: str) -> str:
    seeds = results.load(suite)[0].get("seeds")
    return f"{suite} --seed {' '.join(map(str, seeds))}" if seeds else suite


def _comparisons(comparisons: Sequence[Sequence[str]]) -> str:
    lines = []
    for title, against, suite, *directions in comparisons:
        for direction in directions:
            each = _summaries(suite)[direction]
            passes = direction.split()[-1].replace("both", "both passes")
            calls = f"{title}: {passes}" if len(directions) > 1 else title
            lines.append((calls, against, f"{each.mean:.2f}", f"{each.worst:.2f}", _card(suite), f"`{suite}`"))
    return _table(("Calls", "Against", "Mean", "Worst", "On", "Suite"), lines)


def _random_calls() -> str:
    lines = []
    for suite, (title, against) in RANDOM_SUITES.items():
        command = f"`{_command(suite)}`"
        for direction, each in _summaries(suite).items():
            figures = (f"{each.mean:.2f}", f"{each.worst:.2f}", f"{each.behind:.0%}")
            lines.append((f"{title}: {direction}", against, *figures, _card(suite), command))
    return _table(("Calls", "Against", "Mean", "Worst", f"Under {floors.BEHIND}", "On", "Suite"), lines)


def _worst_random_calls(count: int = 10) -> str:
    ratios = [
        (row.best_peer / row.ours, suite, row)
        for suite in RANDOM_SUITES
        for row in results.load(suite)[1]
        if row.best_peer
    ]
    worst = sorted(ratios, key=lambda each: each[0])[:count]
    lines = ((f"`{suite}`", row.direction, row.case, f"{row.ours:.0f}", f"{ratio:.2f}") for ratio, suite, row in worst)
    return _table(("Suite", "Pass", "Call", "Microseconds", "Ratio"), lines)


def _headline_kernels() -> str:
    lines = []
    for title, against, suite, direction in _HEADLINE_KERNELS:
        each = _summaries(suite)[direction]
        lines.append((title, against, f"{each.mean:.2f}", f"{each.behind:.0%}", f"{each.worst:.2f}", _card(suite)))
    return _table(("Calls", "Against", "Mean", "Lost by over 3%", "Worst", "On"), lines)


def _models(only: Sequence[str] | None = None) -> str:
    rows = {row.case: (row, _card(suite)) for suite in _MODEL_SUITES for row in results.load(suite)[1]}
    chosen = (rows[case] for case in only or rows)
    lines = ((row.case, f"{row.ours / 1e3:.0f}", f"{row.us['sdpa'] / row.ours:.2f}", card) for row, card in chosen)
    return _table(("Step", "Milliseconds", "Against `sdpa`", "On"), lines)


def _by_column(row: Row) -> dict[str, str]:
    own = next(name for name in results.OURS if name in row.us)
    return {
        "fusedops" if name == own else name: f"{us:.0f}" for name, us in row.us.items() if name == own or name != "auto"
    }


def _suite(suite: str, *directions: str) -> str:
    facts, rows = results.load(suite)
    rows = [row for row in rows if not directions or row.direction.split()[0] in directions]
    rows = [row for row in rows if not row.direction.endswith(" rate")]  # these repeat a row, for its floor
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
    source = f"`python -m benchmarks {_command(suite)}` on {facts['device']}; {versions}."
    table = _table(header, (cells(*item) for item in cases.items()))
    return f"<details><summary>{title}</summary>\n\n{source}\n\n{table}\n\n</details>"


_OVERVIEWS: dict[str, Callable[[], str]] = {
    "floors": _floors,
    "peers": lambda: _comparisons(_PEERS),
    "random-calls": _random_calls,
    "worst-random-calls": _worst_random_calls,
    "headline-kernels": _headline_kernels,
    "yardsticks": lambda: _comparisons(_YARDSTICKS),
    "all-models": _models,
    "headline-models": lambda: _models(_HEADLINE_MODELS),
}


def render(page: str) -> str:
    """Fills each `<!-- NAME -->` ... `<!-- end -->` block with its table.

    Words after a suite's name select its rows by the first word of their direction.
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
