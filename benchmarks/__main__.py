"""Runs benchmark suites and saves their rows. A ratio is the fastest peer's time over ours."""

from __future__ import annotations

import argparse
import functools
import itertools
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from . import (
    activations,
    attention,
    batching,
    busy,
    cases,
    decode,
    diffusion,
    extras,
    flex,
    floors,
    fp8,
    frozen,
    fused,
    host,
    indexing,
    interfaces,
    latent,
    models,
    peers,
    pruning,
    random_calls,
    results,
    serving,
    sparse24,
    top_k,
    trainers,
    training,
    wide_heads,
)

SUITES: dict[str, Callable[[], Iterable[results.Row]]] = {
    **{name: functools.partial(attention.bursts, shapes) for name, shapes in cases.SUITES.items()},
    **{
        f"triton-{name}": functools.partial(attention.bursts, cases.SUITES[name], ("triton", "FA2"))
        for name in ("long", "vision")
    },
    "sharp": attention.sharp,
    "activations": activations.rows,
    "wide": wide_heads.rows,
    "busy": lambda: itertools.chain(busy.rows(), busy.against_idle()),
    "flex": flex.rows,
    "flex-more": flex.more_rows,
    "flex-build": flex.building_rows,
    "extras": extras.against_peers,
    "modifiers": extras.against_plain,
    "decode": decode.rows,
    "serving": serving.rows,
    "serving-more": serving.more_rows,
    "batching": batching.rows,
    "latent": latent.rows,
    "top-k": top_k.rows,
    "fp8": fp8.times,
    "eight-bits": fp8.keyword_rows,
    "fp8-error": fp8.errors,
    "sustained": attention.sustained,
    "deterministic": attention.deterministic,
    "derivatives": attention.derivatives,
    "host": lambda: itertools.chain(host.warm_calls(), host.both_passes(), host.first_calls()),
    "fresh": host.fresh_lengths,
    "interfaces": interfaces.rows,
    "kvcache": interfaces.cache_rows,
    "models": models.rows,
    "compiled": functools.partial(models.rows, models.COMPILED),
    "diffusers": diffusion.rows,
    "sage": diffusion.sage_rows,
    "training": training.steps,
    "trainers": trainers.rows,
    "sparse24": sparse24.rows,
    "sparse24-more": sparse24.more_rows,
    "frozen": frozen.rows,
    "fused": fused.rows,
    "pruning": pruning.rows,
    "indexing": indexing.rows,
    "scatter": indexing.scatter_rows,
    "layers": indexing.layer_rows,
    "cpu": host.on_cpu,
}
SEEDED_SUITES = {f"random-{name}": functools.partial(random_calls.rows, name) for name in random_calls.FAMILIES}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = [*SUITES, *SEEDED_SUITES]
    parser.add_argument("suites", nargs="+", choices=names, metavar="SUITE", help=", ".join(names))
    parser.add_argument("--output", type=Path, default=results.FOLDER, help="default: benchmarks/results")
    parser.add_argument("--commit", help="the commit to record, for a copy of the code without its repository")
    parser.add_argument("--seed", type=int, nargs="+", default=[0], help="a random suite draws 60 calls from each")
    arguments = parser.parse_args()
    if set(arguments.suites) != {"cpu"}:
        if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
            parser.error("every suite but `cpu` needs a Hopper GPU")
        if not peers.xformers():
            print("xFormers is not installed, so FlashAttention-3 is not among the peers", file=sys.stderr)

    summaries: list[floors.Summary] = []
    for suite in arguments.suites:
        print(f"{suite} (microseconds)")
        rows = []
        runs = [SUITES[suite]()] if suite in SUITES else map(SEEDED_SUITES[suite], arguments.seed)
        for row in itertools.chain.from_iterable(runs):
            print(row, flush=True)
            rows.append(row)
        facts = results.environment(suite != "cpu", arguments.commit)
        results.save(arguments.output, suite, facts if suite in SUITES else facts | {"seeds": arguments.seed}, rows)
        summaries += floors.summaries(suite, rows)
    print(*summaries, sep="\n")
    sys.exit(0 if all(summary.met for summary in summaries) else 1)


if __name__ == "__main__":
    main()
