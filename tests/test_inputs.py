import contextlib

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

from torchvfa import inputs

TABLE = np.array([[1, 0], [0, 1], [1, 1]])
FORMS = {
    "list": TABLE.tolist(),
    "bool": TABLE.astype(bool),
    "uint64": TABLE.astype(np.uint64),
    "big-endian": TABLE.astype(">f4"),
    "reversed view": TABLE[::-1].astype(float)[::-1],
    "read-only": np.broadcast_to(TABLE.astype(float), (3, 2)),
    "bfloat16": torch.tensor(TABLE).bfloat16(),
    "rows of tensors": list(torch.tensor(TABLE)),
    "mixed frame": pd.DataFrame({"a": TABLE[:, 0] > 0, "b": pd.array(TABLE[:, 1], dtype="Int64")}),
    "SciPy": scipy.sparse.csr_array(TABLE),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
def test_every_array_type_gives_the_same_matrix(form):
    matrix = inputs.as_matrix("x", FORMS[form])
    assert matrix.dtype == torch.float64
    assert matrix.to_dense().tolist() == TABLE.tolist()


@pytest.mark.parametrize("value", [None, "12", ["a"], [[1], [2, 3]], [1j], torch.tensor([1j]), {"a": 1}])
def test_what_is_not_an_array_of_reals_is_named(value):
    with pytest.raises(TypeError, match="^x must"):
        inputs.as_tensor("x", value)


def test_shapes_are_mended_only_where_that_is_unambiguous():
    assert inputs.as_vector("x", np.float32([[1], [2]])).dtype == torch.float32
    assert inputs.as_vector("x", [[1], [2]]).shape == (2,)
    assert inputs.as_matrix("x", [1, 2]).shape == inputs.as_states("x", [1, 2], 1).shape == (2, 1)
    with pytest.raises(ValueError, match=r"\(2,\), got \(1, 2\)"):
        inputs.as_vector("x", [[1, 2]], length=2)


def test_the_first_bad_entry_is_quoted():
    with pytest.raises(ValueError, match=r"got inf at index \(1, 0\)"):
        inputs.as_matrix("x", [[0, 1], [np.inf, np.nan]])
    with pytest.raises(ValueError, match="0 to 2, got 3 at index 1"):
        inputs.as_indices("x", [2, 3], below=3)
    with pytest.raises(ValueError, match="NaN"):
        inputs.as_matrix("x", scipy.sparse.csr_array([[0, np.nan]]))
    assert inputs.as_vector("x", [1e308, 1e308]).tolist() == [1e308, 1e308]


def test_numbers_and_counts_respect_their_ranges():
    assert inputs.check_number("x", torch.tensor(0.5), 0, 1) == 0.5
    assert inputs.check_count("x", np.int8(0), 0) == 0
    for value in (0, 1.5, np.nan):
        with pytest.raises(ValueError, match=r"in \(0, 1\]"):
            inputs.check_number("x", value, 0, 1, strict=True)
    for value in (True, 2.5, "3"):
        with pytest.raises(TypeError, match="whole number"):
            inputs.check_count("x", value)


def test_oversized_work_is_refused_with_its_size_and_a_remedy():
    with pytest.raises(MemoryError, match="8,000,000.0 GB.*Use less."):
        inputs.check_memory("It", 10**15, "Use less.")


@pytest.mark.parametrize(("limit", "fits"), [("1000000\n", False), ("max\n", True)])
def test_a_containers_memory_limit_counts(limit, fits, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(limit)
    monkeypatch.setattr(inputs, "_MEMORY_LIMITS", (tmp_path / "memory.max", tmp_path / "absent"))
    with contextlib.nullcontext() if fits else pytest.raises(MemoryError, match="total memory is 0.0 GB"):
        inputs.check_memory("The table", 10**6, "")
