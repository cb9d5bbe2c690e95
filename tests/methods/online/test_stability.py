import pytest
import torch
from torch.testing import assert_close

from torchvfa import collect
from torchvfa.envs import BairdFeatures, BairdStar, ChainWalk, TsitsiklisVanRoy, TsitsiklisVanRoyFeatures
from torchvfa.methods import td_stability
from torchvfa.nn import OneHot, Polynomial

CHAIN, QUADRATIC = ChainWalk(20).model, Polynomial(0, 19, 2)


@pytest.mark.parametrize(("gamma", "stable"), [(0.88, True), (0.89, False)])
def test_bairds_star_loses_stability_at_fifteen_seventeenths(gamma, stable):
    model, policy = BairdStar().model, BairdStar.target_policy
    report = td_stability(BairdFeatures(), model, policy, gamma=gamma, distribution=[1 / 7] * 7)
    sampled = td_stability(BairdFeatures(), model.transitions(BairdStar.behavior_policy), policy, gamma=gamma)
    assert report.stable == sampled.stable == stable
    assert ("TDC" in str(report)) != stable
    assert len(report.eigenvalues) == 7
    assert_close(sampled.matrix, report.matrix)
    assert td_stability(BairdFeatures(), model, policy, gamma=gamma).stable  # on-policy


def test_tsitsiklis_and_van_roys_matrix_has_its_closed_form():
    model = TsitsiklisVanRoy(0.1).model
    report = td_stability(TsitsiklisVanRoyFeatures(), model, gamma=0.95, distribution=[0.5, 0.5, 0])
    assert report.matrix.item() == pytest.approx((5 - 0.95 * (6 - 4 * 0.1)) / 2)
    assert report.max_step == 0


def test_the_largest_step_is_where_the_expected_update_stops_contracting():
    report = td_stability(QUADRATIC, CHAIN, [1] * 20, gamma=0.5, distribution=[0.05] * 20)
    for share in (0.99, 1.01):
        update = torch.eye(3) - share * report.max_step * report.matrix
        assert (torch.linalg.eigvals(update).abs().max() < 1) == (share < 1)


@pytest.mark.parametrize("lam", [0, 0.5, 1])
def test_errors_match_direct_measurement_and_the_classical_bound(lam):
    report = td_stability(QUADRATIC, CHAIN, gamma=0.9, lam=lam)
    phi, values = QUADRATIC(CHAIN.states), CHAIN.values(gamma=0.9)
    best = torch.linalg.lstsq(phi, values).solution
    assert report.error == pytest.approx((phi @ report.fixed_point - values).square().mean().sqrt())
    assert report.best_error == pytest.approx((phi @ best - values).square().mean().sqrt())
    assert report.error - 1e-12 <= report.error_bound <= (1 - 0.9 * lam) / 0.1 * report.best_error + 1e-12


def test_data_give_what_the_model_gives():
    values, exact = CHAIN.values(gamma=0.9), td_stability(QUADRATIC, CHAIN, gamma=0.9)
    report = td_stability(QUADRATIC, CHAIN.transitions(), gamma=0.9, true_values=lambda state: values[state.long()])
    assert_close(report.fixed_point, exact.fixed_point)
    assert (report.error, report.error_bound) == pytest.approx((exact.error, exact.error_bound))
    traced = td_stability(QUADRATIC, collect(ChainWalk(20), steps=20_000, seed=0), gamma=0.9, lam=0.8)
    assert_close(traced.matrix, td_stability(QUADRATIC, CHAIN, gamma=0.9, lam=0.8).matrix, rtol=0, atol=0.05)


def test_action_values_have_the_exact_fixed_point():
    report = td_stability(OneHot(20), CHAIN.transitions(), lambda state: state[:, 0] > 9, gamma=0.9, n_actions=2)
    assert_close(report.fixed_point.view(2, 20).T, CHAIN.action_values(torch.arange(20) > 9, gamma=0.9))


def test_a_task_that_never_ends_has_no_undiscounted_fixed_point():
    report = td_stability(OneHot(20), CHAIN.transitions(), gamma=1)
    assert report.fixed_point is None
    assert not report.stable
