"""The tile table compiles cleanly. NVRTC needs no GPU."""

import os
import re
from unittest import mock

import pytest
import torch

import fusedops
from fusedops._attention.backends.hopper import decode, guard, latent
from fusedops._attention.backends.hopper.backward import passes as backward_passes
from fusedops._attention.backends.hopper.backward import tiles as backward_tiles
from fusedops._attention.backends.hopper.block_mask import bias_as_mask
from fusedops._attention.backends.hopper.forward import fp8, tiles
from fusedops._attention.backends.hopper.forward import plan as forward
from fusedops._attention.backends.hopper.jobs import Planning
from fusedops._attention.backends.hopper.lists import resolve, select
from fusedops._attention.backends.hopper.modifiers import ADDED, Flags
from fusedops._attention.backends.hopper.ragged import plan as ragged
from fusedops._attention.backends.hopper.ragged.tiles import tiles_for
from fusedops._attention.backends.hopper.variants import LATENT_SIZES, variants
from fusedops._attention.functions.tracing import trace
from fusedops._attention.mask import ListsSignature
from fusedops._runtime import compiler, job_counters, launch
from tests.support.attention import BF16, EMULATED, FP16, FP32
from tests.support.variants import EVERYTHING, with_extras

# The largest size of each row of the table and each slab width, and some that end inside a slab.
SIZES = [(dim, dim) for dim in (8, 32, 40, 64, 80, 96, 120, 128, 160, 192, 224, 256)] + [
    (192, 128),
    (64, 128),
    (256, 24),
    (40, 256),
]
USUAL_SIZES = [(40, 40), (64, 64), (128, 128), (192, 192), (256, 256), (192, 128)]


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_no_spill_and_no_serialised_wgmma(nvrtc, sizes):
    if sizes not in USUAL_SIZES and not os.environ.get("COMPILE_ALL_SIZES"):
        pytest.skip("slow; set COMPILE_ALL_SIZES=1 after a change to a kernel")
    chosen = variants(FP16 if SIZES.index(sizes) % 2 else BF16, *sizes)
    if not os.environ.get("COMPILE_ALL_SIZES"):  # the sizes share out the ragged variants, which compile slowly
        slow = [each for each in chosen if each.entry == "fusedops_fmha_ragged"]
        chosen = [each for each in chosen if each not in slow] + slow[USUAL_SIZES.index(sizes) % 3 :: 3]
    faults = {}
    for variant in chosen:
        cubin, report = compiler.compile_variant(variant)
        assert cubin.startswith(b"\x7fELF")
        # Each decoding warp holds 16 rows of Q and of the output, which at head size 256 takes every register.
        room = 16 if variant.entry == "fusedops_fmha_decode" else 0
        # A scheduler that rounds dQ puts a few words of a job aside. The deterministic kernels have no such work.
        room = 32 if dict(variant.constants).get("CONVERT_DQ_EARLY") else room
        # The ragged kernel's scheduler has 32 registers beside three math groups, and a narrow job at 256 needs all.
        room = 80 if variant.entry == "fusedops_fmha_ragged" else room
        spills = [size for size in re.findall(r"(\d+) bytes stack", report) if int(size) > room]
        if found := spills + re.findall(r"C75\d\d|warning", report):
            faults[str(variant)] = found
    assert not faults


MOST_SPILLED_BYTES = {1: 64, 2: 192}
"""With at most one modifier, and with more."""


def assert_compiles_cleanly(variant, most_spilled=MOST_SPILLED_BYTES[1]):
    _, report = compiler.compile_variant(variant)
    assert not re.findall(r"C75\d\d|warning", report), variant
    assert int(re.search(r"(\d+) bytes stack", report)[1]) <= most_spilled, variant


def test_extras_pages_and_fp8_spill_little_and_serialise_no_wgmma(nvrtc):
    plain = next(iter(tiles.forward_candidates(64, 128)))
    for variant in (
        *with_extras(128, EVERYTHING),
        *with_extras(40, Flags(bias=True, bias_gradient=ADDED)),
        forward.variant(BF16, plain._replace(fp8=True)),
        ragged.variant(BF16, tiles_for(128, 128, fp8_cache=True)._replace(paged=True)),
        ragged.variant(
            BF16, tiles_for(128, 128, fp8_cache=True)._replace(groups=1, all_narrow=True, resident_blocks=2)
        ),
        ragged.variant(BF16, tiles_for(128, 128)._replace(paged=True, invariant=True)),
        ragged.variant(FP16, tiles_for(64, 64, Flags(bias=True, tiled=True))),
        *(
            forward.variant(BF16, next(iter(tiles.forward_candidates(dim, dim, flags, causal=True))))
            for dim in (64, 128)
            for flags in (Flags(softcap=True), Flags(alibi=True))
        ),
        *decode.variants(FP16, 40, 24, 8, 16, Flags(True, True, True)),
        guard.variant(FP16, True),
        fp8.variant(64),
    ):
        modifiers = sum(bool(dict(variant.constants).get(name)) for name in ("SOFTCAP", "ALIBI", "BIAS", "DROPOUT"))
        assert_compiles_cleanly(variant, MOST_SPILLED_BYTES[1 + (modifiers > 1)])


def with_functions(dim, score_mod=None):
    sizes = (2, 16, 8192, 8192)
    program = score_mod and trace(score_mod, FP32, torch.device("cpu")).lowered("score_mod", sizes).program
    return with_extras(dim, Flags(tiled=True, score=program))


def test_tile_masks_eight_bits_and_latent_keys_spill_little_and_serialise_no_wgmma(nvrtc):
    table = torch.zeros(16, 257)
    for variant in (
        *with_functions(128),
        *with_functions(64, lambda s, b, h, q, k: s + table[h, (k - q).clamp(-128, 128) + 128]),
        *(forward.variant(BF16, tiles.with_fp8_weights(dim)) for dim in (64, 128, 256)),
        forward.variant(FP16, next(iter(tiles.forward_candidates(64, 128)))._replace(int8=True)),
        latent.variant(BF16, True, latent.job_shape()),
        latent.variant(BF16, True, latent.job_shape(planning=Planning.EVEN)),
        *decode.variants(BF16, 128, 128, 1, 0, Flags(bias=True), bias=decode.Bias(16, False, True)),
        backward_passes.variant(
            BF16, backward_tiles.passes_of(backward_tiles.Form.LONG, 128, 128)[0], 0, False, in_chunks=True
        ),
    ):
        assert_compiles_cleanly(variant)


def test_wide_heads_masks_as_tiles_and_lists_compile_cleanly(nvrtc):
    listed = Flags(listed=True)
    for variant in (
        *variants(BF16, 512, 512),
        bias_as_mask.variant(BF16, boolean=False, aligned=True),
        resolve.variant(ListsSignature(1, 2048, 1, torch.int32), as_bits=False),
        resolve.variant(ListsSignature(1, 16, 128, torch.int64), as_bits=True),
        *(forward.variant(BF16, *tiles.forward_candidates(dim, dim, listed, causal=True)) for dim in (64, 128, 256)),
        *(backward_passes.variant(BF16, each, 0, False) for each in backward_tiles.possible_passes(256, 256, listed)),
        select.SELECT,
    ):
        assert_compiles_cleanly(variant)


def test_every_head_size_fits_with_extras():
    ragged_flags = (Flags(), Flags(softcap=True), Flags(tiled=True), Flags(tiled=True, bias=True))
    for dim in range(8, 257, 8):
        decoding = [decode.variants(BF16, dim, dim, rows, 0, Flags())[0] for rows in (1, 8)]
        for each in (
            *with_extras(dim, EVERYTHING),
            *with_extras(dim, Flags(dropout=True)),
            *with_extras(dim, Flags(softcap=True)),
            *with_functions(dim),
            *decoding,
            *(
                ragged.variant(BF16, tiles_for(dim, dim, flags, in_fp8))
                for flags in ragged_flags
                for in_fp8 in (False, dim % 16 == 0)
            ),
        ):
            assert dict(each.constants)["SHARED_BYTES"] <= 227 << 10


def test_every_head_size_fits_in_shared_memory():
    for head_dim in range(8, 257, 8):
        for value_dim in range(8, 257, 8):
            assert all(
                dict(each.constants).get("SHARED_BYTES", 0) <= 227 << 10 for each in variants(BF16, head_dim, value_dim)
            )


@pytest.mark.emulated
@pytest.mark.parametrize("head_dim, value_dim", [(512, 512), LATENT_SIZES])
def test_a_plain_call_needs_only_the_kernels_that_are_compiled_ahead(monkeypatch, head_dim, value_dim):
    loaded = []
    monkeypatch.setattr(
        launch, "load", lambda variant, _: loaded.append(variant) or mock.Mock(device=0, shared_bytes=0)
    )
    monkeypatch.setattr(launch.Launch, "__call__", lambda *_: None)
    monkeypatch.setattr(job_counters, "of", lambda _: mock.Mock(take=lambda _: (0, None)))
    q, k, _ = (x.requires_grad_(head_dim == 512) for x in EMULATED.inputs(1, 300, 300, 2, head_dim, kv_heads=1))
    with fusedops.backend("hopper"):
        out = fusedops.memory_efficient_attention(q, k, k[..., :value_dim], fusedops.LowerTriangularMask())
    if out.requires_grad:
        out.sum().backward()
    assert loaded and set(loaded) <= set(variants(BF16, head_dim, value_dim))
