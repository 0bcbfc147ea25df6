"""The tools that try kernels, which must work when a GPU is at hand."""

import os
import time

import pytest
import torch

from benchmarks import batching, diffusion, frozen, interfaces, isolation, models, tune
from fusedops import flash_attn_interface
from fusedops._attention.backends.hopper.backward import tiles as backward_tiles
from fusedops._attention.backends.hopper.forward import tiles
from fusedops._attention.backends.hopper.modifiers import Flags


def _work(jobs):
    for folder, candidate in jobs:
        if candidate == "faults":
            os._exit(1)
        if candidate == "hangs":
            time.sleep(600)
        (folder / candidate).touch()
        yield


def test_jobs_go_on_after_a_fault_and_a_hang(tmp_path, capsys):
    names = ["first", "faults", "hangs", "faults", "last"]
    isolation.run(_work, [(tmp_path, name) for name in names], patience=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "last"]
    assert [line.split(":")[0].strip() for line in capsys.readouterr().out.splitlines()] == ["faults", "hangs"]


def test_tune_names_its_candidates():
    forward = tiles.ForwardTiles(64, 64, 64, groups=3, keys=128, flags=Flags(softcap=True))
    assert "groups=3 keys=128" in tune.describe(forward) and "softcap=True" in tune.describe(forward)
    assert tune.describe(backward_tiles.passes_of(backward_tiles.Form.WIDE, 256, 256)).count(" + ") == 2


def test_whole_models_are_timed_and_checked(monkeypatch):
    pytest.importorskip("transformers")
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "initializer_range": 0.5}
    llama = models.LLAMA._replace(settings=models.LLAMA.settings | small | {"vocab_size": 256, "head_dim": 8})
    cases = [
        models.Case("packed", llama, models.train, lambda: models.documents([5, 3]), rounds=1),
        models.Case("padded", llama, models.generate, lambda: models.tokens(3, 12, "left"), rounds=1),
        models.Case("static", llama, models.compiled_generate, lambda: models.tokens(3, 12, "left"), rounds=1),
    ]
    assert all(row.ours > 0 and row.best_peer > 0 for row in models.rows(cases, "cpu", torch.float32))
    monkeypatch.setattr(
        "fusedops._attention.routes.attend", lambda call, *_: (call.q.transpose(1, 2).contiguous() * 9, None, None)
    )
    with pytest.raises(AssertionError, match="differ from sdpa"):
        list(models.rows(cases, "cpu", torch.float32))


def test_diffusers_models_are_timed():
    pytest.importorskip("diffusers")
    dit, unet = diffusion.CASES
    small_dit = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "cross_attention_dim": 16}
    small_unet = {"block_out_channels": (32,) * 4, "attention_head_dim": 2, "layers_per_block": 1}
    cases = [
        case._replace(settings=case.settings | small, latents=(2, 4, 8, 8), text=(2, 3, case.text[2]))
        for case, small in ((dit, small_dit), (unet, small_unet))
    ]
    assert [row.ours > 0 and row.best_peer > 0 for row in diffusion.rows(cases, "cpu", torch.float32)] == [True] * 2


def test_the_interfaces_are_compared_on_the_same_work():
    for _, ours, base in interfaces.same_calls("cpu", (5, 3)):
        torch.testing.assert_close(ours().flatten(), base().flatten())
    step = interfaces.cache_step(2, 9, 4, 2, "cpu")
    flash_attn_interface.flash_attn_with_kvcache(**step)
    assert torch.equal(step["v_cache"][:, -1:], step["v"])


def test_the_frozen_decoding_step_is_checked_against_the_dense_one(monkeypatch):
    sizes = frozen.ModelSizes(layers=2, width=32, hidden=48, heads=4, key_heads=2, cached_tokens=5)
    with torch.no_grad():
        calls = frozen.decoding_step(sizes, 3, "cpu", torch.float32)
        torch.testing.assert_close(calls["auto"](), calls["dense"]())
        monkeypatch.setattr("fusedops.sparse24._backends.pytorch.multiply", lambda w, x, *_: x @ w.abs().t())
        with pytest.raises(AssertionError, match="frozen model is wrong"):
            frozen.decoding_step(sizes, 3, "cpu", torch.float32)


def test_the_batching_suite_runs():
    pytest.importorskip("transformers")
    small = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 8}
    model = models.LLAMA._replace(settings=models.LLAMA.settings | small)
    (row,) = batching.rows(model, (3, 40), 4, "cpu")
    assert row.ours > 0 and row.best_peer > 0
