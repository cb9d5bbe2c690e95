import numpy as np
import pytest
import torch
from sklearn.linear_model import Lasso
from torch.testing import assert_close

from torchvfa.methods import SparseRBFRegressor
from torchvfa.nn import RBF


def peaked(x):
    return (3 * x).sin() + torch.exp(-0.5 * ((x - 0.7) / 0.02) ** 2)


def sample(n=400, noise=0.05):
    x = torch.rand(n, dtype=torch.float64)
    return x, peaked(x) + noise * torch.randn(n)


GRID = torch.linspace(0.02, 0.98, 500, dtype=torch.float64)


def test_it_solves_the_lasso_on_its_dictionary():
    x, y = sample(40)
    regressor = SparseRBFRegressor(penalty=1e-3, widths=[0.02, 0.1]).fit(x, y)
    features = RBF(x.repeat(2)[:, None], torch.tensor([0.02, 0.1], dtype=torch.float64).repeat_interleave(40))
    design = features(x[:, None]).detach().numpy()
    expected = Lasso(1e-3, tol=1e-10, max_iter=10**6).fit(design, y.numpy()).predict(design)
    assert_close(regressor(x), torch.from_numpy(expected), rtol=0, atol=1e-4)


def test_wide_units_fit_the_slope_and_narrow_ones_the_peak():
    regressor = SparseRBFRegressor().fit(*sample())
    centers, widths = regressor.units()
    assert (regressor.predict(GRID) - peaked(GRID)).square().mean().sqrt() < 0.025
    assert regressor.n_active < 40
    assert widths.max() > 0.2
    assert ((centers - 0.7).abs() < 0.03)[widths < 0.03].any()


def test_noise_alone_gets_almost_no_fit():
    x = torch.rand(1000, 2)
    assert SparseRBFRegressor().fit(x, torch.randn(1000))(x).std() < 0.1


def test_the_path_starts_at_the_mean_and_fits_ever_closer():
    x, y = sample()
    regressor = SparseRBFRegressor().fit(x, y)
    path = regressor.path(x)
    assert_close(path[:, 0], y.mean().expand(len(y)))
    assert_close(path[:, regressor.chosen], regressor(x))
    assert ((path - y[:, None]).square().mean(0).diff() < 1e-9).all()


def test_units_of_measure_do_not_matter():
    x, y = sample()
    converted = SparseRBFRegressor().fit(1e6 + 50 * x.numpy(), 1e-8 * y.numpy())
    assert_close(1e8 * converted(1e6 + 50 * GRID), SparseRBFRegressor().fit(x, y)(GRID), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("x", "y"), [([2.0], [3.0]), ([2.0, 2.0], [1.0, 5.0]), ([0.0, 1.0, 2.0], [3.0] * 3)])
def test_data_with_no_trend_give_the_mean(x, y):
    assert SparseRBFRegressor().fit(x, y)([2.0, 9.0]).tolist() == pytest.approx([3, 3])


def test_a_state_dict_carries_the_fit():
    regressor, fresh = SparseRBFRegressor().fit(*sample()), SparseRBFRegressor()
    fresh.load_state_dict(regressor.state_dict())
    assert torch.equal(fresh(GRID), regressor(GRID))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"y must have shape \(3,\)"):
        SparseRBFRegressor().fit([1, 2, 3], [1, 2])
    with pytest.raises(ValueError, match="x.*NaN"):
        SparseRBFRegressor().fit([1, np.nan], [1, 2])
    with pytest.raises(ValueError, match="widths"):
        SparseRBFRegressor(widths=[[1, 2, 3]]).fit(torch.eye(2), [1, 2])
    with pytest.raises(RuntimeError, match="Call fit"):
        SparseRBFRegressor()([1.0])
