"""Which backend runs, on made-up cards and under every override."""

import subprocess
import sys
import threading

import pytest
import torch

import fusedops
from fusedops import fmha
from fusedops import memory_efficient_attention as attention
from fusedops._attention.call import Call, Options
from fusedops._attention.plans import planning
from fusedops._runtime import dispatch, settings
from fusedops._runtime.device import Device
from fusedops._runtime.plan_cache import forget_plans
from fusedops.fmha import attn_bias as masks
from tests.support.attention import BF16, FP16, FP32, FP64

X = torch.zeros(1, 4, 2, 8)
CARDS = {
    "H100": Device("cuda", 0, "H100", 90, 132, 91900),
    "A100": Device("cuda", 0, "A100", 80, 108, 91900),
    "B200": Device("cuda", 0, "B200", 100, 148, 91900),
    "RTX 4090": Device("cuda", 0, "RTX 4090", 89, 128, 91900),
    "T4": Device("cuda", 0, "T4", 75, 40, 91900),
    "future": Device("cuda", 0, "future", 140, 200, 91900),
    "MI300": Device("rocm", 0, "MI300"),
}


@pytest.fixture
def explain(monkeypatch, card):
    monkeypatch.setattr(settings, "triton_is_interpreted", lambda: False)

    def on(name, q_len=512, kv_len=512, dim=64, dtype=BF16, mask=None, heads=4, **arguments):
        forget_plans()
        card(CARDS[name])
        q, k = (
            torch.empty(1, length, heads, dim, dtype=dtype, device="meta", requires_grad=True)
            for length in (q_len, kv_len)
        )
        return fusedops.explain(q, k, k, mask, **arguments)

    return on


def bias(kv_len=512, dtype=BF16, learned=False):
    return torch.empty(512, kv_len, dtype=dtype, device="meta", requires_grad=learned)


@pytest.mark.parametrize(
    ("name", "call", "forward", "backward"),
    [
        ("H100", {}, "hopper", "hopper"),
        ("H100", {"dim": 20, "dtype": FP16}, "hopper", "hopper"),
        ("H100", {"q_len": 1, "kv_len": 4096}, "hopper", "hopper"),
        ("H100", {"p": 0.1}, "hopper", "hopper"),
        ("H100", {"softcap": 30}, "hopper", "hopper"),
        ("H100", {"dtype": FP32}, "cutlass", "cutlass"),
        ("H100", {"dtype": FP32, "q_len": 1}, "triton", "triton"),
        ("H100", {"dtype": FP32, "mask": bias(dtype=FP32)}, "triton", "triton"),
        ("H100", {"dtype": FP32, "q_len": 8192, "kv_len": 8192}, "triton", "triton"),
        ("H100", {"dtype": FP32, "dim": 128, "q_len": 4096, "kv_len": 4096}, "triton", "triton"),
        ("H100", {"dim": 512, "dtype": FP16}, "hopper", "hopper"),
        ("H100", {"q_len": 1, "dim": 512, "dtype": FP16}, "triton", "hopper"),
        ("H100", {"dim": 520}, "cutlass", "cutlass"),
        ("H100", {"dtype": FP64}, "torch", "torch"),
        ("H100", {"scale": 0.0, "dtype": FP16}, "triton", "triton"),
        ("H100", {"mask": bias(learned=True), "p": 0.5}, "hopper", "hopper"),
        ("H100", {"mask": bias(dtype=FP16), "dim": 256, "dtype": FP16}, "hopper", "hopper"),
        ("H100", {"mask": bias(dtype=FP32), "dtype": FP16}, "triton", "triton"),
        ("A100", {"softcap": 30, "dtype": FP16}, "triton", "triton"),
        ("A100", {"alibi_slopes": torch.ones(4, device="meta")}, "triton", "triton"),
        ("A100", {"sinks": torch.ones(4, device="meta")}, "triton", "triton"),
        ("T4", {"softcap": 30, "dtype": FP16}, "torch", "torch"),
        ("A100", {}, "flash2", "flash2"),
        ("B200", {}, "cudnn", "cudnn"),
        ("B200", {"dim": 256}, "flash2", "flash2"),
        ("B200", {"q_len": 4}, "flash2", "flash2"),
        ("A100", {"heads": 65536, "dtype": FP16}, "triton", "triton"),
        ("A100", {"mask": masks.LowerTriangularMask(), "q_len": 2048}, "cutlass", "cutlass"),
        ("RTX 4090", {"dim": 224}, "flash2", "cutlass"),
        ("T4", {"dtype": FP16}, "cutlass", "cutlass"),
        ("T4", {}, "torch", "torch"),
        ("future", {"dtype": FP16}, "triton", "triton"),
        ("MI300", {"dtype": FP16}, "triton", "triton"),
    ],
)
def test_choice(explain, name, call, forward, backward):
    verdict = explain(name, **call)
    assert (verdict.forward, verdict.backward) == (forward, backward), verdict


def test_deterministic_mode_rules_out_atomic_sums(explain, deterministic):
    verdict = explain("A100")
    assert (verdict.forward, verdict.backward) == ("flash2", "triton")
    assert "flash2: does not take deterministic mode" in str(verdict)


def test_overrides_from_weakest_to_strongest(explain, monkeypatch):
    monkeypatch.setenv("FUSEDOPS_DISABLE", "Hopper, flash2, flash3")
    assert explain("H100").forward == "triton"
    monkeypatch.setenv("FUSEDOPS_BACKEND", " HOPPER , torch")
    assert explain("H100").forward == "torch"
    monkeypatch.setenv("FUSEDOPS_FMHA_BACKEND", "cutlass")
    assert explain("H100").forward == "cutlass"
    with fusedops.backend("hopper", "cudnn"):
        assert (explain("H100").forward, explain("A100").forward, explain("T4").forward) == ("hopper", "cudnn", None)
        with fusedops.backend("torch"):
            verdict = explain("H100", op=(fmha.flash.FwOp, None))
        assert (verdict.forward, verdict.backward, explain("H100").backward) == ("flash2", "torch", "hopper")
    assert explain("H100").forward == "cutlass"


def test_dropout_needs_one_backend(explain):
    assert explain("H100", p=0.5, op=(None, fmha.cutlass.BwOp)).forward == "cutlass"
    with pytest.raises(ValueError, match="one backend for both passes"):
        explain("H100", p=0.5, op=fusedops.MemoryEfficientAttentionCutlassFwdFlashBwOp)


def test_a_forced_backend_never_falls_back(monkeypatch):
    attention(X, X, X)
    with pytest.raises(ValueError, match=r"op=.*\n.*ck: needs an AMD GPU"):
        attention(X, X, X, op=fusedops.MemoryEfficientAttentionCkOp)
    with pytest.raises(ValueError, match="backward pass"):
        attention(X.clone().requires_grad_(), X, X, op=(None, fmha.flash.BwOp))
    with torch.no_grad():
        attention(X.clone().requires_grad_(), X, X, op=(None, fmha.flash.BwOp))
    monkeypatch.setenv("FUSEDOPS_BACKEND", "cudnn")
    with pytest.raises(ValueError, match=r"FUSEDOPS_BACKEND.*\n.*needs an NVIDIA GPU"):
        attention(X, X, X)


def test_everything_disabled(monkeypatch):
    monkeypatch.setenv("FUSEDOPS_DISABLE", "torch, triton")
    with pytest.raises(NotImplementedError, match=r"^No operator found for"):
        attention(X, X, X)


@pytest.mark.parametrize("variable", ["FUSEDOPS_BACKEND", "FUSEDOPS_FMHA_BACKEND", "FUSEDOPS_DISABLE"])
def test_unknown_names_list_the_known_ones(monkeypatch, variable):
    monkeypatch.setenv(variable, "torch,flsh")
    with pytest.raises(ValueError, match=rf"{variable}: unknown backend 'flsh'.*hopper.*torch"):
        attention(X, X, X)
    with pytest.raises(ValueError, match="unknown backend 'flsh'"):
        fusedops.backend("flsh")


def test_a_backend_block_belongs_to_its_thread():
    seen = []
    with fusedops.backend("hopper"):
        thread = threading.Thread(target=lambda: seen.append(fusedops.explain(X, X, X).forward))
        thread.start(), thread.join()
    assert seen == ["torch"]


def test_plans_are_logged_once_and_bounded(monkeypatch, capsys):
    monkeypatch.setenv("FUSEDOPS_LOG", "1")
    monkeypatch.setattr(planning.PLANS, "capacity", 5)
    forget_plans()
    attention(X, X, X), attention(X.clone(), X, X)
    assert capsys.readouterr().err.count("fusedops: torch runs the forward pass") == 1
    for scale in range(1, 40):
        attention(X, X, X, scale=scale)
    assert 5 <= len(planning.PLANS) <= 10


def test_new_shapes_do_not_evict_one_that_runs_at_every_step(monkeypatch):
    monkeypatch.setattr(planning.PLANS, "capacity", 5)
    forget_plans()
    every_step = Call(X, X, X), Options()
    first = planning.plan_for(*every_step)
    for length in range(1, 40):
        keys = torch.zeros(X.shape[0], length, *X.shape[2:], dtype=X.dtype)
        attention(X, keys, keys)
        assert planning.plan_for(*every_step) is first


@pytest.mark.parametrize("when", ["planning", "first launch"])
def test_a_failed_kernel_warns_once_and_the_next_backend_serves(monkeypatch, recwarn, when):
    def fail():
        raise dispatch.KernelUnavailable("no NVRTC")

    def plan(name):
        if name == "torch":
            return lambda: name
        return fail() if when == "planning" else fail

    def serve(override):
        return dispatch.Fallback(
            dispatch.Selection(lambda: "a call", ("hopper", "torch"), override, lambda _: []), plan
        )

    monkeypatch.setattr(dispatch, "_warned", set())
    assert [serve(dispatch.Override()).run() for _ in range(2)] == ["torch"] * 2
    assert [str(warning.message) for warning in recwarn] == ["fusedops: torch serves instead of hopper: no NVRTC"]
    with pytest.raises(ValueError, match="hopper: no NVRTC"):
        serve(dispatch.Override(("hopper",), "op=")).run()


def test_import_is_light_and_info_runs():
    code = "import sys, torch; old = set(sys.modules); import fusedops; "
    code += "print(torch.cuda.is_initialized(), *set(sys.modules) - old)"
    initialized, *loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert initialized == "False" and not [
        name for name in loaded if name.startswith(("triton", "cuda", "torch._dynamo"))
    ]
    report = subprocess.check_output([sys.executable, "-m", "fusedops.info"], text=True)
    assert "memory_efficient_attention.cutlassF-pt:" in report and "attention.torch:" in report


def test_forcing_triton_binds_the_small_operators(monkeypatch):
    monkeypatch.setattr(settings, "triton_is_interpreted", lambda: False)
    x = torch.randn(1, 5, 3, 64).half()
    with fusedops.backend("triton"):
        with pytest.raises(ValueError, match="No backend chosen by"):
            fusedops.merge_attentions([x, x], [torch.zeros(1, 3, 5)] * 2)
        with pytest.raises(ValueError, match="No backend chosen by"):
            fusedops.quantize_fp8(x, x, x)


def test_a_new_length_repeats_no_validation_of_types(monkeypatch):
    checked, check = [], planning.validate.check_kind
    monkeypatch.setattr(planning.validate, "check_kind", lambda *call: checked.append(check(*call)))
    forget_plans()
    for length in (5, 6, 7):
        attention(*torch.zeros(3, 1, length, 2, 8))
    assert len(checked) == 1


@pytest.mark.parametrize(
    "call, cause", [({"dtype": FP32}, "float32"), ({"dtype": FP64}, "float64"), ({"dim": 520}, "512")]
)
def test_what_hopper_declines(explain, call, cause):
    with fusedops.backend("hopper"):
        verdict = explain("H100", **call)
    assert verdict.forward is None and verdict.backward is None
    assert cause in str(verdict).splitlines()[2]


@pytest.mark.parametrize("dim", [1, 20, 64, 100, 256])
@pytest.mark.parametrize("lengths", [(1, 1), (1, 5000), (5000, 1), (333, 777)], ids=str)
def test_hopper_takes_every_plain_call_in_16_bits(explain, dim, lengths):
    with fusedops.backend("hopper"):
        for mask in (None, masks.LowerTriangularMask(), masks.LocalAttentionFromBottomRightMask(5, 9)):
            verdict = explain("H100", *lengths, dim, mask=mask)
            assert (verdict.forward, verdict.backward) == ("hopper", "hopper")


def test_flash3_takes_a_gappy_paged_cache_with_many_queries(explain):
    table = torch.arange(64, dtype=torch.int32, device="meta").view(2, 32)
    mask = masks.PagedBlockDiagonalGappyKeysMask.from_seqlens([256, 256], [3, 20], [100, 200], table, 16, device="meta")
    assert explain("H100", 512, 1024, mask=mask, op=(fmha.flash3.FwOp, None)).forward == "hopper"
    assert explain("H100", 512, 1024, mask=mask).forward == "hopper"


def _flex_loss(q):
    return fusedops.flex_attention(q, q, q, lambda s, *_: s * 2).sum()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: _flex_loss(x),
        lambda x: torch.func.grad(_flex_loss)(x),
        lambda x: torch.vmap(_flex_loss)(x[None]),
        lambda x: torch.func.jvp(_flex_loss, (x,), (x,)),
        lambda x: torch.func.grad(lambda x: attention(x, x, x).sum())(x),
        lambda x: torch.func.jvp(lambda x: attention(x, x, x), (x,), (x,)),
        lambda x: fusedops.create_block_mask(lambda b, h, q, k: q >= k, None, None, 9, 9, "cpu"),
        lambda x: fusedops.quantize_int8(x, x, x),
        lambda x: fusedops.quantize_fp8(x, x, x),
        lambda x: fusedops.flash_attn.flash_attn_with_kvcache(x, x, x),
    ],
)
def test_a_forced_backend_binds_on_every_route(call):
    x = torch.randn(1, 2, 2, 64).half()
    call(x)
    with fusedops.backend("hopper"), pytest.raises(ValueError, match="hopper"):
        call(x)
