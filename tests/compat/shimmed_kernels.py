"""Run by `test_install.py` under the shim for the hub's kernels."""

import importlib.metadata

import kernels
import pytest
import torch

import fusedops


def test_what_nanochat_asks_for():
    interface = kernels.get_kernel("varunneal/flash-attention-3").flash_attn_interface
    assert interface is fusedops.flash_attn_interface and kernels.has_kernel("kernels-community/flash-attn3")
    version_2 = kernels.get_kernel("kernels-community/flash-attn2", version=4)
    assert version_2.flash_attn_varlen_func is fusedops.flash_attn.flash_attn_varlen_func
    assert callable(version_2.flash_attn_interface._wrapped_flash_attn_forward)


def test_other_names_are_passed_on():
    if hasattr(kernels, "_served_by_fusedops"):
        with pytest.raises(ModuleNotFoundError, match="kernels package is not installed"):
            kernels.get_kernel("kernels-community/activation")
    else:
        with pytest.raises(TypeError, match="no_such_option"):
            kernels.get_kernel("kernels-community/activation", no_such_option=1)


@pytest.mark.parametrize("name", ["flash-attn2", "flash-attn3", "vllm-flash-attn3"])
def test_transformers(device, calls, name):
    transformers = pytest.importorskip("transformers")
    if not transformers.utils.is_kernels_available():
        pytest.skip("transformers needs a release of the kernels package that it knows")
    assert importlib.metadata.version("kernels")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=2, vocab_size=99, initializer_range=0.2)
    options = {"attn_implementation": f"kernels-community/{name}", "dtype": torch.float16}
    model = transformers.AutoModel.from_config(config, **options).to(device).eval()
    tokens = torch.randint(99, (2, 20), device=device)
    real = torch.arange(20, device=device) < torch.tensor([[20], [9]], device=device)
    ours = model(tokens, real)[0]
    model.set_attn_implementation("eager")
    torch.testing.assert_close(ours[real], model(tokens, real)[0][real], atol=2e-2, rtol=2e-2)
    assert len(calls) == 1
