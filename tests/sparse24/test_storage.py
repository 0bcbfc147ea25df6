import copy
import io
import pickle

import pytest
import torch

from fusedops import sp24
from tests.support import DATA
from tests.support.sparse24 import integers, mask_of, same

VERSION_1 = DATA / "sparse24_version_1.pt"


def saved(thing, **options):
    file = io.BytesIO()
    torch.save(thing, file, **options)
    file.seek(0)
    return file


@pytest.mark.parametrize("algo", ["", "largest_notranspose"])
@pytest.mark.parametrize(
    "twin_of",
    [lambda x: torch.load(saved(x), weights_only=True), copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))],
)
def test_round_trips(on, algo, twin_of):
    sparse = sp24.sparsify24(integers(21, 135, on=on), algo, backend="cusparselt")
    for x in (sparse, sparse.t(), torch.nn.Parameter(sparse)):
        twin, dense = twin_of(x), integers(x.shape[1], 8, on=on)
        assert (type(twin), twin.requires_grad) == (type(x), x.requires_grad)
        assert isinstance(twin, torch.nn.Parameter) == isinstance(x, torch.nn.Parameter)
        assert torch.equal(mask_of(twin), mask_of(x))
        same(twin, x.to_dense())
        same(twin @ dense, x @ dense)


def test_map_location(device):
    sparse = sp24.sparsify24(integers(21, 135, on=device))
    same(torch.load(saved(sparse), map_location="cpu"), sparse.to_dense().cpu())
    same(torch.load(saved(sparse.cpu()), map_location=device), sparse.to_dense())
    assert torch.load(saved(sparse), map_location="meta").shape == (21, 135)


def test_copies_made_together_share_a_mask():
    sparse = sp24.sparsify24(torch.randn(8, 8))
    a, b = copy.deepcopy([sparse, sparse * 2])
    same(a + b, 3 * sparse.to_dense())


def test_a_file_of_version_1_opens():
    file = torch.load(VERSION_1, weights_only=True)
    assert len(file) == 3
    for sparse, dense, keep in file:
        same(sparse, dense)
        same(sparse.t() @ torch.eye(len(dense), dtype=dense.dtype), dense.t())
        assert torch.equal(mask_of(sparse), keep)


def test_unreadable_files_say_so():
    sparse = sp24.sparsify24(torch.randn(8, 8))
    restore, (state,) = sparse.__reduce_ex__(2)
    for change, words in (
        ({"version": 2}, "upgrade"),
        ({"values": torch.ones(3)}, "damaged"),
        ({"mask": torch.tensor([255] * 4 + [0] * 4).byte(), "values": torch.ones(32)}, "not 2:4"),
        ({"mask": torch.full((8,), 0x33).byte(), "values": torch.ones(32)}, "not 2:4"),
        ({"rows_24": False, "columns_24": False}, "not 2:4"),
        ({"witness": torch.zeros(8).byte()}, "zipfile"),
    ):
        with pytest.raises(RuntimeError, match=words):
            restore(state | change)
