"""Programs and files of each release keep working. A release's folder holds what that release itself wrote:

- `names.json`, for the latest release: each public name, with the name, kind and default of each of its parameters.
- `sparse24.pt`: saved `Sparse24Tensor`s beside their dense values.
- `attention.pt`: the arguments of `memory_efficient_attention`, with masks and quantised tensors, beside the result.
- `layers.pt`: how to load a 2:4 model, its state dict, the model pickled whole, an input and its result.
- `pickles.pt`: masks, FP8 tensors and layers, pickled whole, beside their results.
"""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest
import torch

import fusedops


def every(name):
    paths = sorted(Path(__file__).parent.glob(f"*/{name}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.parent.name)


def breaks(function, released):
    """Why a call that was written for the released parameters would fail now, or mean something else."""
    now = inspect.signature(function).parameters
    for place, (name, kind, default) in enumerate(released):
        if kind.startswith("VAR_"):
            if kind not in [parameter.kind.name for parameter in now.values()]:
                yield f"*{name} is gone"
        elif name not in now:
            yield f"{name} is gone"
        elif kind != "KEYWORD_ONLY" and (list(now).index(name), now[name].kind.name) != (place, kind):
            yield f"{name} has moved"
        elif default != "required" and now[name].default is inspect.Parameter.empty:
            yield f"{name} has lost its default"
        elif default not in ("required", "optional", repr(now[name].default)):
            yield f"{name} has another default"
    for name, parameter in now.items():
        is_new = name not in [old for old, _, _ in released] and not parameter.kind.name.startswith("VAR_")
        if is_new and parameter.default is inspect.Parameter.empty:
            yield f"{name} is new and required"


IN_THE_CHANGELOG = {f"fusedops.{module}:Sparse24MLP": ["algo has another default"] for module in ("sp24", "sparse24")}


@every("names.json")
def test_every_name_keeps_its_arguments(path):
    faults = {}
    for name, released in json.loads(path.read_text()).items():
        thing = pkgutil.resolve_name(name)
        if released and (found := list(breaks(thing, released))):
            faults[name] = found
    assert faults == IN_THE_CHANGELOG


def test_a_changed_signature_is_noticed():
    released = [["a", "POSITIONAL_OR_KEYWORD", "required"], ["b", "POSITIONAL_OR_KEYWORD", "1"]]
    assert not list(breaks(lambda a, b=1, c=2: None, released))
    for changed in (lambda b, a: 0, lambda a, b=2: 0, lambda a: 0, lambda a, b=1, *, c: 0, lambda a, *, b=1: 0):
        assert list(breaks(changed, released))


@every("sparse24.pt")
def test_sparse_tensors_open(path):
    pairs = torch.load(path, weights_only=True)
    assert pairs
    for sparse, dense in pairs:
        assert isinstance(sparse, fusedops.Sparse24Tensor)
        assert torch.equal(sparse.to_dense(), dense)


@every("pickles.pt")
def test_pickles_open_and_give_the_same_results(path):
    stored = torch.load(path, weights_only=False)
    for arguments, result in stored["attention"]:
        torch.testing.assert_close(fusedops.memory_efficient_attention(*arguments), result)
    for layer, x, result in stored["layers"]:
        torch.testing.assert_close(layer(x), result)
    assert stored["operators"] == [fusedops.fmha.flash.FwOp, fusedops.fmha.cutlass.BwOp, fusedops.SwiGLUEagerOp]


@every("attention.pt")
def test_masks_and_quantised_tensors_open_and_give_the_same_results(path):
    cases = torch.load(path, weights_only=False)
    assert cases
    for arguments, result in cases:
        # The results are in bfloat16, and CPUs round their products differently.
        one_rounding = torch.finfo(result.dtype).eps * result.abs().max().item()
        torch.testing.assert_close(fusedops.memory_efficient_attention(*arguments), result, atol=one_rounding, rtol=0)


@every("layers.pt")
def test_models_and_their_state_dicts_open_and_give_the_same_results(path):
    cases = torch.load(path, weights_only=False)
    assert cases
    for how, state, pickled, x, result in cases:
        model = torch.nn.Sequential(torch.nn.Linear(136, 72), torch.nn.GELU(), torch.nn.Linear(72, 20)).to(x.dtype)
        if how == "frozen":
            fusedops.sparse24.load_frozen(model, state)
        else:
            fusedops.sparsify_linears(model).load_state_dict(state)
        torch.testing.assert_close(model(x), result)
        torch.testing.assert_close(pickled(x), result)
