import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from torch.testing import assert_close

from torchvfa.methods.kernel.dictionary import Dictionary
from torchvfa.methods.kernel.steps import Steps, regroup, state_points, survey
from torchvfa.methods.kernel.tuning import Spectrum
from torchvfa.nn import GaussianKernel, MaternKernel, PolynomialKernel

KERNELS = [GaussianKernel(0.3), GaussianKernel(5), MaternKernel(1, nu=0.5), PolynomialKernel(3)]


@given(st.sampled_from(KERNELS), st.integers(1, 300), st.integers(1, 3), st.integers(0, 3), st.integers(1, 10))
def test_the_centres_reproduce_the_kernel_to_the_tolerance(kernel, n, d, decimals, digits):
    points = state_points(torch.from_numpy(np.random.default_rng(n).normal(size=(n, d)).round(decimals)))
    dictionary = Dictionary(kernel, torch.ones(1, 1).double())
    dictionary.cover(points[: 1 + n // 2], 10.0**-digits, n)
    features, gram = dictionary.cover(points, 10.0**-digits, n), kernel(points[:, :-1])
    size = gram.diagonal().sqrt()
    assert ((gram - features @ features.T).abs() / size.outer(size)).max() <= 10.0**-digits + 1e-9
    assert len(dictionary) == len(dictionary.centers.unique(dim=0))


def numbered(start, end):
    return Steps(torch.arange(start, end).double()[:, None].expand(-1, 6), 1)


@given(st.lists(st.integers(0, 30), min_size=1), st.integers(1, 20))
def test_regrouping_keeps_every_row_in_order(lengths, size):
    ends = np.cumsum(lengths)
    chunks = list(regroup(map(numbered, ends - lengths, ends), size))
    assert [row for chunk in chunks for row in chunk.reward.tolist()] == list(range(ends[-1]))
    assert all(len(chunk) == size for chunk in chunks[:-1])


def test_a_survey_samples_the_whole_stream_evenly():
    count, sample = survey(
        (numbered(i, i + 500) for i in range(0, 20_000, 500)), 2000, torch.Generator().manual_seed(0)
    )
    assert (count, len(sample)) == (20_000, 2000)
    assert_close(sample.reward, torch.arange(0, 20_000, 10).double(), rtol=0, atol=600)


def test_closed_form_hold_outs_equal_refitting():
    features, target = torch.randn(50, 8).double(), torch.randn(50).double()
    spectrum = Spectrum(features, torch.tensor([0.7]).double())
    for size, errors in ((1, spectrum.left_out_errors(target)[:, 0]), (3, spectrum.held_out_errors(target))):
        for held in torch.arange(50).split(size):
            kept = ~torch.isin(torch.arange(50), held)
            predicted = Ridge(0.7, fit_intercept=False).fit(features[kept], target[kept]).predict(features[held])
            assert_close(errors[held], target[held] - torch.from_numpy(predicted), rtol=1e-6, atol=1e-6)
