"""Runs under `--with xformers`."""

import dataclasses
import functools
import gzip

import pytest
import torch
import xformers
import xformers.profiler
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from xformers import attn_bias_utils, info, utils
from xformers.checkpoint import selective_checkpoint_wrapper
from xformers.ops import common, fmha
from xformers.ops.tree_attention import TreeAttnMetadata

import fusedops
from fusedops._attention.call import BOTH_PASSES
from fusedops._attention.routes import operators
from tests.support.diffusion_models import flux, needs_diffusers, unet

MASKS = [getattr(fmha.attn_bias, name) for name in fmha.attn_bias.__all__ if name.endswith(("Mask", "TensorBias"))]


@needs_diffusers
def test_diffusers(device, calls):
    from diffusers.models.attention_processor import XFormersAttnProcessor

    model, inputs = unet(device)
    expected = model(**inputs).sample
    model.set_attn_processor(XFormersAttnProcessor())
    torch.testing.assert_close(model(**inputs).sample, expected, atol=2e-3 if device == "cuda" else 1e-4, rtol=1e-3)
    assert calls

    model, inputs = flux(device)
    model.set_attention_backend("native")
    expected = model(*inputs).sample
    calls.clear()
    model.set_attention_backend("xformers")
    torch.testing.assert_close(model(*inputs).sample, expected, atol=1e-4, rtol=1e-4)
    assert len(calls) == 2


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(16, 48)

    def forward(self, x):
        q, k, v = self.project(x).unflatten(2, (3, 2, 8)).unbind(2)
        return fmha.memory_efficient_attention(q, k, v, fmha.LowerTriangularMask()).sin()


def by_pytorchs_policy(block):
    """As lingua does it."""
    kept = [torch.ops.xformers_flash.flash_fwd.default, torch.ops.xformers.efficient_attention_forward_cutlass.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, kept)
    return functools.partial(checkpoint, block, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize(
    "wrap, forward_passes",
    [
        (by_pytorchs_policy, 1),
        (lambda block: functools.partial(xformers.checkpoint, block), 1),
        (lambda block: selective_checkpoint_wrapper(block, policy_fn=["xformers_flash3.flash_fwd.default"]), 1),
        (
            lambda block: selective_checkpoint_wrapper(
                block, policy_fn=["aten.addmm.default", "other.operator.default"]
            ),
            2,
        ),
        (lambda block: selective_checkpoint_wrapper(block, policy_fn=lambda *_, **__: False), 2),
    ],
)
def test_a_policy_that_lists_xformers_attention_keeps_ours(device, monkeypatch, wrap, forward_passes):
    planned, plan_for = [], operators.plan_for
    monkeypatch.setattr(operators, "plan_for", lambda *x: planned.append(x[1].passes) or plan_for(*x))
    block, x = Block().to(device), torch.randn(2, 5, 16, device=device, requires_grad=True)
    got = torch.autograd.grad(wrap(block)(x).sum(), x)
    assert planned.count(BOTH_PASSES) == forward_passes
    torch.testing.assert_close(got, torch.autograd.grad(block(x).sum(), x))


def test_the_wrapper_keeps_the_state_dict_and_compiles():
    block, x = Block(), torch.randn(2, 5, 16, requires_grad=True)
    wrapped = selective_checkpoint_wrapper(block, policy_fn=[torch.ops.xformers_flash.flash_fwd.default])
    assert wrapped.state_dict().keys() == block.state_dict().keys()
    compiled = torch.compile(wrapped, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (compiled, block)))
    assert torch.ops.xformers_flash.flash_fwd.default in xformers.list_operators(block, x)
    with pytest.raises(NotImplementedError, match="memory_budget"):
        selective_checkpoint_wrapper(block, 0.5)


def test_profilers_run_in_their_steps(tmp_path):
    events = []

    class Own(xformers.profiler.PyTorchProfiler):
        """As lingua's, it sets the attributes itself."""

        def __init__(self, main_profiler):
            self.main_profiler, self.num_steps = main_profiler, 0
            self.pytorch_profiler = torch.profiler.profile(on_trace_ready=self._on_trace, activities=self.ACTIVITIES)

        def _analyze_trace(self, prof):
            super()._analyze_trace(prof)
            events.extend(event.name for event in prof.events() if event.name.startswith("step"))

    schedule = [(Own, 2, 4), (xformers.profiler.MemSnapshotsProfiler, 0, 2)]
    with xformers.profiler.profile(output_dir=tmp_path, module=Block(), schedule=schedule) as running:
        assert xformers.profiler.profiler._Profiler._CURRENT_PROFILER is running
        for step in range(6):
            with torch.profiler.record_function(f"step {step}"):
                torch.ones(3).sum()
            xformers.profiler.step()
    assert sorted(set(events)) == ["step 2", "step 3"] and "Step time" in running.format_summary()
    (trace,) = tmp_path.glob("profile_CPU_CUDA*/*.pt.trace.json*")
    assert b"step 2" in gzip.decompress(trace.read_bytes())
    xformers.profiler.step()
    with pytest.raises(ValueError, match="schedule"):
        xformers.profiler.profile(tmp_path, schedule=[(Own, 0, 2), (Own, 1, 3)])


def test_the_default_schedule(tmp_path, device):
    with xformers.profiler.profile(tmp_path):
        for _ in range(8):
            torch.ones(3, device=device).sum()
            xformers.profiler.step()
    assert {path.parent.name for path in tmp_path.glob("*/*.gz")} == {"profile_CPU_CUDA_000007", "profile_CUDA_000008"}
    assert len(list(tmp_path.glob("*.html"))) == torch.cuda.is_available()


@pytest.mark.parametrize("groups", [(), (2,)], ids=["BMHK", "BMGHK"])
@pytest.mark.parametrize("kind", [None, torch.Tensor, *MASKS], ids=lambda kind: getattr(kind, "__name__", None))
def test_random_masks_and_the_reference(kind, groups):
    layout = "BMGHK" if groups else "BMHK"
    mask = attn_bias_utils.create_attn_bias(kind, 3, 2, 2, 5, 12, "cpu", torch.float32, False, layout, page_size=4)
    assert type(mask) is (kind or type(None))
    q, k, v = (torch.randn(3, length, *groups, 2, 8) for length in (5, 12, 12))
    if isinstance(mask, fmha.VARLEN_BIASES):
        q, k, v = (x.flatten(0, 1)[None] for x in (q, k, v))
    out = fmha.memory_efficient_attention(q, k, v, mask)
    torch.testing.assert_close(out, attn_bias_utils.ref_attention(q, k, v, mask))


def test_packing_a_cache_into_pages():
    q, (k, v), lengths = torch.randn(1, 2, 2, 8), torch.randn(2, 2, 12, 2, 8), [5, 12]
    table, *pages = attn_bias_utils.pack_kv_cache(k, v, lengths, 4)
    paged = fmha.attn_bias.PagedBlockDiagonalPaddedKeysMask.from_seqlens([1, 1], lengths, table, 4)
    padded = fmha.attn_bias.BlockDiagonalPaddedKeysMask.from_seqlens([1, 1], 12, lengths)
    expected = fmha.memory_efficient_attention(q, k.view(1, 24, 2, 8), v.view(1, 24, 2, 8), padded)
    assert pages[0].shape[1] == 20
    torch.testing.assert_close(fmha.memory_efficient_attention(q, *pages, paged), expected)


def test_registries(capsys):
    xformers.get_python_lib().define("twice(Tensor x) -> Tensor")
    xformers.get_python_lib().impl("twice", lambda x: 2 * x, "CPU")

    @common.register_operator
    class Twice(common.BaseOperator):
        OPERATOR, NAME, OPERATOR_CATEGORY = common.get_operator("xformers_python", "twice"), "twice", "own"

    @common.register_operator
    class Absent(Twice):
        OPERATOR, NAME = common.get_xformers_operator("absent"), "absent"

    assert Twice.OPERATOR(torch.ones(())) == 2
    assert info.get_features_status().items() >= {("own.twice", "available"), ("own.absent", "unavailable")}
    info.print_info()
    assert fusedops.__version__ in capsys.readouterr().out
    assert TreeAttnMetadata is fusedops.tree_attention.TreeAttnMetadata

    classes, names, config = {}, set(), dataclasses.make_dataclass("Config", ["a", "b"])
    register = utils.get_registry_decorator(classes, names, common.BaseOperator, config)
    assert register("one")(Twice) is Twice and classes == {"one": (Twice, config)}
    with pytest.raises(ValueError, match="already registered"):
        register("one")(Absent)
    assert utils.generate_matching_config({"a": 1, "c": 2}, config) == config(1, None)
    assert "xformers.utils" in utils.import_all_modules(xformers.__path__[0], "xformers")


@pytest.mark.gpu
def test_timing_in_a_graph():
    assert utils.do_bench_cudagraph(torch.ones(9, device="cuda").sum, rep=1) > 0
