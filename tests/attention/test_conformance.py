"""Every backend, over all that it declares, against float64."""

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import fusedops
from fusedops.fmha import attn_bias as masks
from tests.support.attention import BF16, FP16, FP32, FP64, check, every_target
from tests.support.checks import check_cache_with_nan, check_mask_case, check_with_nan_in_unseen_keys
from tests.support.masks import ARRANGEMENTS, BANDS, MASK_CASES, arrange, cache_masks

pytestmark = every_target


@pytest.mark.parametrize("case", MASK_CASES, ids=lambda case: case["name"])
def test_mask_cases(target, case):
    check_mask_case(target, case)


@pytest.mark.parametrize("band", BANDS)
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(
    "lengths",
    [(1, 1), (1, 300), (63, 65), (129, 128), (197, 197), (257, 255), (385, 640), (700, 130), (650, 513)],
    ids=str,
)
def test_lengths_around_tile_edges(target, band, dim, lengths):
    if target.interpreted and dim != (64, 128, 256)[(list(BANDS).index(band) + sum(lengths)) % 3]:
        pytest.skip("Triton's interpreter is slow, and takes one head size for each case")
    check(target, *target.inputs(2, *lengths, 2, dim), BANDS[band])


@pytest.mark.parametrize("dim", [*range(8, 257, 8), 1, 20, 131, 512])
@pytest.mark.parametrize("length", [150, 330])
def test_head_sizes(target, dim, length):
    check(target, *target.inputs(2, length, length, 2, dim, FP16), BANDS["causal" if length > 256 else "full"])


@pytest.mark.parametrize("dims", [(192, 128), (64, 128), (128, 64), (40, 256), (256, 24), (20, 12)], ids=str)
@pytest.mark.parametrize("length", [100, 400])
def test_value_size_differs(target, dims, length):
    check(target, *target.inputs(2, length, length, 2, dims[0], value_dim=dims[1]), BANDS["causal"])


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32, FP64], ids=str)
@pytest.mark.parametrize("length", [120, 333])
def test_dtypes_and_scale(target, dtype, length):
    check(target, *target.inputs(2, length, length, 3, 64, dtype), scale=0.3)


@pytest.mark.parametrize(
    "shape", [(2, 100, 6, 2, 64), (2, 400, 8, 1, 128), (1, 1100, 8, 2, 64), (1, 600, 8, 1, 256)], ids=str
)
@pytest.mark.parametrize("band", ["full", "causal"])
def test_grouped_heads(target, shape, band):
    batch, length, heads, kv_heads, dim = shape
    check(target, *target.inputs(batch, length, length, heads, dim, kv_heads=kv_heads), BANDS[band])


@pytest.mark.parametrize("kv_len", [77, 200, 300])
def test_many_queries_on_few_keys(target, kv_len):
    check(target, *target.inputs(1, 2100, kv_len, 2, 64))


@pytest.mark.parametrize("layout", ["BMK", "BMGHK", "BMGHK expanded", "BMHK expanded", "BMHK only K expanded"])
@pytest.mark.parametrize("bias", [False, True])
def test_layouts(target, layout, bias):
    heads = {"BMK": (), "BMGHK": (2, 3), "BMHK": (3,)}[layout.split()[0]]
    q, k, v = (target.randn(2, length, *heads, 64) for length in (70, 300, 300))
    if "expanded" in layout:
        k = k[..., :1, :].expand(k.shape)
        v = v if "only" in layout else v[..., :1, :].expand(v.shape)
    check(target, q, k, v, target.randn(2, *heads, 70, 300).requires_grad_(target.backend != "cudnn") if bias else None)


@pytest.mark.parametrize(
    "shape", [(2, 3, 43, 51), (1, 3, 43, 51), (2, 1, 1, 51), (43, 51), (51,), (2, 3, 43, 1)], ids=str
)
@pytest.mark.parametrize("kind", ["constant", "learned", "boolean", "causal"])
def test_bias(target, shape, kind):
    bias = target.randn(*shape, dtype=FP16)
    if kind != "constant":
        bias = bias > -1 if kind == "boolean" else bias.requires_grad_(target.backend != "cudnn")
    check(target, *target.inputs(2, 43, 51, 3, 32, FP16), BANDS["causal"].add_bias(bias) if kind == "causal" else bias)


@pytest.mark.parametrize("shape", [(2, 1, 3, 9, 11), (1, 2, 1, 9, 11), (9, 11)], ids=str)
def test_bias_broadcast_over_groups(target, shape):
    q, k, v = (target.randn(2, length, 2, 3, 16, dtype=target.precise) for length in (9, 11, 11))
    check(target, q, k, v, target.randn(*shape, dtype=q.dtype).requires_grad_(target.backend != "cudnn"))


PACKINGS = {
    "crops": ([197, 37, 37, 0, 197, 1, 37, 256],) * 2,
    "documents": ([1, 700, 129, 0, 64, 300, 5],) * 2,
    "cross": ([30, 0, 200, 300, 65], [90, 40, 600, 300, 129]),
    "many": ([(7 * i) % 13 for i in range(150)],) * 2,
}


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("dim", [64, 128, 192])
@pytest.mark.parametrize(
    "rule",
    [
        None,
        ("make_causal",),
        ("make_causal_from_bottomright",),
        ("make_local_attention", 70),
        ("make_local_attention_from_bottomright", 70),
    ],
    ids=str,
)
def test_packed_sequences(target, packing, dim, rule):
    q_lengths, kv_lengths = PACKINGS[packing]
    mask = masks.BlockDiagonalMask.from_seqlens(q_lengths, kv_lengths, device=target.device)
    mask = getattr(mask, rule[0])(*rule[1:]) if rule else mask
    check_with_nan_in_unseen_keys(target, *target.inputs(1, sum(q_lengths), sum(kv_lengths), 4, dim, kv_heads=2), mask)


@pytest.mark.parametrize("kind", cache_masks([1] * 4, 128, "cpu"))
@pytest.mark.parametrize("q_lengths", [[1, 1, 1, 1], [1, 0, 1, 1], [130, 100, 3, 20]], ids=str)
@pytest.mark.parametrize("padding", [128, 640])
def test_caches_with_nan_in_unused_slots(target, kind, q_lengths, padding):
    check_cache_with_nan(target, kind, q_lengths, padding)


@pytest.mark.parametrize("band", ["causal", "window"])
@pytest.mark.parametrize("kv_len", [100, 600])
def test_nan_in_keys_outside_the_band(target, band, kv_len):
    check_with_nan_in_unseen_keys(target, *target.inputs(2, 40, kv_len, 2, 64), BANDS[band])


@pytest.mark.parametrize("shape", [(100, 64), (400, 128), (300, 192)], ids=str)
@pytest.mark.parametrize("band", ["full", "bottom-right"])
def test_gradient_through_the_lse(target, shape, band):
    length, dim = shape
    check(target, *target.inputs(2, length, length - 30, 2, dim, FP16), BANDS[band], lse_gradient=True)


@pytest.mark.parametrize("length", [100, 700])
def test_deterministic_mode(target, length, deterministic):
    check(target, *target.inputs(1, length, length, 8, 64, kv_heads=1), BANDS["causal"])


@settings(max_examples=30, suppress_health_check=list(HealthCheck))
@given(
    sizes=st.tuples(
        st.integers(1, 3),
        st.integers(2, 420),
        st.integers(2, 420),
        st.sampled_from([(1, 1), (3, 3), (4, 2)]),
        st.sampled_from([40, 64, 128]),
    ),
    arrangements=st.lists(ARRANGEMENTS, min_size=4, max_size=4),
    window=st.none() | st.tuples(st.integers(0, 300), st.integers(0, 300)),
)
def test_any_shape_strides_and_window(target, sizes, arrangements, window):
    target.passes(*target.inputs(1, 64, 64, 1, 64))  # skips a backend that is not installed
    batch, q_len, kv_len, (heads, kv_heads), dim = sizes
    tensors = [
        *target.inputs(batch, q_len, kv_len, heads, dim, kv_heads=kv_heads),
        target.randn(batch, q_len, heads, dim),
    ]
    q, k, v, d_out = map(arrange, tensors, arrangements)
    mask = window and masks.LocalAttentionFromBottomRightMask(*window)
    with fusedops.backend(target.backend):
        declared = fusedops.explain(q, k, v, mask).forward
    # Our own backends take every such call, wherever they run.
    assert declared or target.backend not in ("torch", "triton", "hopper")
    assume(declared)
    check(target, q, k, v, mask, d_out=d_out)
