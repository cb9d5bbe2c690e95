import pytest
import torch
from torch.testing import assert_close

from torchvfa import linalg


@pytest.mark.usefixtures("_two_threads")
@pytest.mark.parametrize("m", [0, 1, 2, 3, 4, 7, 21])
@pytest.mark.parametrize("n", [1, 8, 9])
def test_a_thin_product_equals_numpys_in_any_layout(m, n, monkeypatch):
    monkeypatch.setattr(linalg, "LARGE", 0)
    monkeypatch.setattr(linalg, "CACHED_ENTRIES", 1)  # so that n = 9 takes two pieces
    rows, wide = torch.randn(n, m).double().T, torch.randn(n, 10).double()
    for matrix in (wide, wide.T.contiguous().T, wide[:, ::2]):
        assert_close(linalg.thin_product(rows, matrix).numpy(), rows.numpy() @ matrix.numpy())
