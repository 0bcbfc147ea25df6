"""Runs an unmodified script, or with -m a module, with fusedops in the place of other attention libraries."""

from __future__ import annotations

import argparse
import os
import runpy
import sys

from . import install


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fusedops.compat", description=__doc__)
    parser.add_argument(
        "--with",
        dest="names",
        default="xformers",
        help="any of xformers (the default), flash_attn, flash_attn_2, flash_attn_3, kernels, sageattention, sdpa "
        "and flex, joined by commas",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="the target is a module")
    parser.add_argument("target")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    if not given.is_module and not os.path.exists(given.target):
        parser.error(f"{given.target} does not exist")
    try:
        install(*given.names.split(","))
    except ValueError as error:
        parser.error(str(error).replace("names", "--with", 1))
    while sys.argv[1] != given.target or sys.argv[0] == "--with":  # argparse would drop a "--" among the target's own
        del sys.argv[0]
    del sys.argv[0]
    if given.is_module:
        runpy.run_module(given.target, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(given.target))
        runpy.run_path(given.target, run_name="__main__")


if __name__ == "__main__":
    main()
