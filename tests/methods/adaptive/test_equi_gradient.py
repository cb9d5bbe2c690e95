import numpy as np
import pytest
import torch
from sklearn.linear_model import LassoLars
from torch.testing import assert_close

from tests.methods.contract import MethodContract, swing_up
from tests.methods.truth.suite import Truth
from torchvfa import Transitions, collect
from torchvfa.envs import SwingUpModel, SwingUpSymmetry, swing_up_score
from torchvfa.methods import ConvergenceWarning, EquiGradientTD


@pytest.fixture
def _short_fits(monkeypatch, request):
    if not request.node.name.startswith(("test_truth", "test_invariants")):
        monkeypatch.setattr("torchvfa.methods.adaptive.equi_gradient._FIT_DESCENTS", 8)


@pytest.mark.usefixtures("_short_fits")
class TestWithAModel(MethodContract):
    def make(self, **options):
        parts = {"model": SwingUpModel(), "symmetry": SwingUpSymmetry()}
        return EquiGradientTD(**{"gamma": 0.9, "max_candidates": 12, "capacity": 10} | parts | options)


@pytest.mark.usefixtures("_short_fits")
class TestWithoutAModel(MethodContract):
    truth = Truth(EquiGradientTD, slow=True)

    def make(self, **options):
        return EquiGradientTD(**{"gamma": 0.9, "max_candidates": 12, "capacity": 10} | options)


def lambda_errors(data, values, next_values, gamma, lam):
    errors = data.reward + gamma * next_values - values
    return torch.stack([errors[t:] @ (gamma * lam) ** torch.arange(len(data) - t).double() for t in range(len(data))])


def episode(number=0):
    return swing_up()[40 * number : 40 * number + 40]


def with_model(**options):
    return EquiGradientTD(gamma=0.9, lam=0.7, model=SwingUpModel(), **{"redundancy": 0} | options)


@pytest.mark.parametrize(("stop", "ratio"), [("fitted", 0.7), ("fitted", 0.2), ("residual", 0.8), ("residual", 0.1)])
def test_each_update_ends_exactly_on_its_stop_rule(stop, ratio):
    method = with_model(stop=stop, stop_ratio=ratio)
    method.bind(episode().spaces)
    for data in map(episode, range(3)):
        before = method(data.state)
        target = lambda_errors(data, before, method(data.next_state), 0.9, 0.7)
        method.update(data)
        fitted = method(data.state) - before
        measured = fitted if stop == "fitted" else target - fitted
        assert float(measured @ measured / (target @ target)) == pytest.approx(ratio)


def test_the_first_update_is_a_lasso_solution():
    data, method = episode(), with_model(widths=[0.1], narrow_cost=0)
    method.update(data)
    target = lambda_errors(data, 0, 0, 0.9, 0.7)
    scaled = data.state / (0.1 * torch.tensor([2 * torch.pi, 20], dtype=torch.float64))
    columns = torch.exp(-0.5 * torch.cdist(scaled, scaled).square())
    alpha = float((columns @ (target - method(data.state))).abs().max()) / len(data)
    lasso = LassoLars(alpha=alpha, fit_intercept=False).fit(columns, target)
    assert method.n_active == (lasso.coef_ != 0).sum() > 1
    assert_close(method(data.state), columns @ torch.from_numpy(lasso.coef_))


def test_the_residual_gradient_variant_fits_the_one_step_errors():
    data, method = episode(), with_model(residual_gradient=True, stop="residual", stop_ratio=0.5)
    method.update(data)
    errors = data.reward + 0.9 * method(data.next_state) - method(data.state)
    assert float(errors @ errors / (data.reward @ data.reward)) == pytest.approx(0.5)


def test_a_unit_goes_when_its_total_weight_reaches_zero():
    def visit(reward):
        return Transitions(state=[0.0], next_state=[1.0], reward=[reward], terminated=[True])

    method = EquiGradientTD(gamma=0.9, widths=[0.1], stop_ratio=0.81, redundancy=0)
    method.update(visit(1.0))
    assert method([0.0]).item() == pytest.approx(0.9)
    report = method.update(visit(-5.0))
    assert (report["basis/removed"], report["basis/added"], report["basis/n_active"]) == (1, 1, 1)
    assert method([0.0]).item() == pytest.approx(0.9 - 0.9 * 5.9)


def test_the_preference_keeps_the_network_small():
    sizes = [with_model(preference=rho) for rho in (1, 3)]
    for method in sizes:
        method.update([episode(number) for number in range(6)] * 3)
    assert sizes[1].n_active < 0.7 * sizes[0].n_active


def test_values_have_the_given_symmetry():
    state = swing_up().state
    v, q = with_model(symmetry=SwingUpSymmetry()), EquiGradientTD(gamma=0.9, symmetry=SwingUpSymmetry())
    v.update(episode())
    q.update(episode())
    assert v(state).std() > 0
    assert_close(v(state), v(-state))
    assert_close(q(state), q(-state).flip(1))
    with pytest.raises(ValueError, match="actions"):
        EquiGradientTD(gamma=0.9, symmetry=torch.neg).update(episode())


def test_a_full_network_folds_units_away_and_keeps_most_of_the_fit():
    small, large = with_model(capacity=8, stop_ratio=0.9), with_model(stop_ratio=0.9)
    small.update(episode())
    large.update(episode())
    state = episode().state
    assert small.n_active == 8 < large.n_active
    assert (small(state) - large(state)).norm() < 0.3 * large(state).norm()


def test_fit_finds_the_values_of_a_chain():
    position = torch.arange(8.0)
    data = Transitions(state=position, next_state=position + 1, reward=torch.ones(8), terminated=position == 7)
    method = EquiGradientTD(gamma=0.9)
    method.fit(data)
    assert_close(method(position), (1 - 0.9 ** (8 - position.double())) / 0.1, rtol=0, atol=0.05)


def test_it_learns_to_swing_up():
    method = EquiGradientTD(gamma=0.9, model=SwingUpModel(), symmetry=SwingUpSymmetry(), periods=[2 * torch.pi, None])
    for seed in range(50):
        method.update(collect("torchvfa/SwingUp-v0", method.policy, steps=40, seed=seed))
    assert swing_up_score(method.policy) > 23


def test_looking_at_the_values_does_not_change_their_rounding():
    method = with_model()
    method.update(episode())
    before = method(episode().state[:5])
    method(torch.randn(5000, 2))  # as a picture does, at moments that the clock decides
    assert torch.equal(method(episode().state[:5]), before)


def test_lambda_starts_at_one_and_halves_its_distance():
    annealed, stepped = with_model(lam_halflife=1), with_model()
    for number, lam in enumerate([1, 0.85, 0.775]):
        stepped.lam = lam
        annealed.update(episode(number))
        stepped.update(episode(number))
    assert_close(annealed(swing_up().state), stepped(swing_up().state))


def test_widened_gaps_are_narrowed_again_in_the_values():
    state, action = torch.zeros(200), torch.arange(200) % 2
    method = EquiGradientTD(gamma=0.9)
    method.fit(Transitions(state=state, action=action, reward=1 + action, next_state=state, terminated=1 + state))
    assert_close(method([0.0]), torch.tensor([1.0, 2.0]).double(), rtol=0, atol=0.03)


@pytest.mark.parametrize("terminates", [False, True])
def test_fit_warns_while_differences_between_states_still_grow(monkeypatch, terminates):
    """Two states that stay as they are, with rewards of ±1. Their values, ±1,000, have a mean of zero throughout."""
    monkeypatch.setattr("torchvfa.methods.adaptive.equi_gradient._FIT_DESCENTS", 4)
    state = torch.tensor([-1.0, 1.0, 0.0])[: 2 + terminates]
    data = Transitions(state=state, next_state=state, reward=state, terminated=state == 0)
    with pytest.warns(ConvergenceWarning):
        assert EquiGradientTD(gamma=0.999).fit(data)["policy/converged"] == 0
    method = EquiGradientTD(gamma=0.5)
    assert method.fit(data)["policy/converged"] == 1
    assert_close(method(state[:, None]), 2 * state.double(), rtol=0, atol=0.05)


def test_a_first_episode_that_settles_sets_neither_the_warp_nor_the_level():
    state = 0.8 ** torch.arange(41.0)
    method = EquiGradientTD(gamma=0.9)
    method.update(Transitions(state=state[:-1], next_state=state[1:], reward=9 - state[1:], terminated=torch.zeros(40)))
    assert not method.input_warp.bends
    assert method.level == 0


def test_short_updates_find_a_heavy_tail_and_a_large_offset():
    x = torch.from_numpy(np.random.default_rng(0).random(1201))
    state, method = (12 * x).exp(), EquiGradientTD(gamma=0.5, max_candidates=60)
    data = Transitions(state=state[:-1], next_state=state[1:], reward=100 + x[:-1], terminated=torch.zeros(1200))
    method.update([data[start : start + 100] for start in range(0, 1200, 100)])
    assert (method(state[:, None]) - (200.5 + x)).square().mean().sqrt() < 0.5 * x.std()
