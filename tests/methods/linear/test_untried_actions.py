"""Under costs a weight of zero looks best, so these tasks tempt every linear method with an action that has no data."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from tests.methods.tabular import one_hot
from torchvfa import Transitions, load, save
from torchvfa.methods import (
    BRM,
    GPRL,
    KBRL,
    LCTD,
    LSTD,
    OMPTD,
    SARSA,
    TD,
    TDC,
    AdaptiveQ,
    FittedQ,
    ValuePursuit,
    lc_mpi,
    policy_iteration,
)
from torchvfa.nn import Concat, Constant, OneHot, Polynomial, RBFGrid, TileCoding

METHODS = [FittedQ, LSTD, BRM, LCTD, OMPTD, SARSA, TD]
GRID = torch.linspace(0.02, 0.98, 25).double()


def logs(action, state=None):
    """Each action costs its own number, and the state wanders at random."""
    state = torch.rand(len(action) + 1).double() if state is None else state
    return Transitions(
        state=state[:-1], next_state=state[1:], action=action, reward=-action, terminated=torch.zeros(len(action))
    )


@pytest.mark.parametrize("ids", [(1, 2), (10, 20)])
@pytest.mark.parametrize("kind", METHODS)
def test_an_action_that_is_never_taken_is_never_chosen(kind, ids, tmp_path):
    method = kind(Polynomial([0], [1], 1), gamma=0.9, n_actions=ids[1] + 1)
    policy_iteration(method, logs(torch.tensor(ids)[torch.randint(2, (500,))]))
    save(method, tmp_path / "method.pt")
    method = load(tmp_path / "method.pt")
    assert method.policy(GRID).tolist() == [method.act([x]) for x in GRID] == [ids[0]] * len(GRID)
    assert_close(method(GRID).amax(1), torch.full_like(GRID, -10 * ids[0]), rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    "features",
    [
        partial(TileCoding, [0], [1], 6, 4),
        partial(RBFGrid, [0], [1], 12),
        lambda: Concat([Constant(1), RBFGrid([0], [1], 12)]),
    ],
    ids=["tiles", "units", "units and a constant"],
)
@pytest.mark.parametrize("kind", [FittedQ, LSTD, OMPTD, SARSA])
def test_nor_is_one_chosen_where_it_was_never_taken(kind, features):
    """Action 0 costs more, and is logged only below 0.4. Above 0.6 a step costs 3 more, which tempts a policy most."""
    state = torch.rand(2001).double()
    action = (torch.rand(2000) < 0.5) | (state[:-1] > 0.4)
    data = logs(action.long(), state)
    method = kind(features(), gamma=0.9, n_actions=2)
    policy_iteration(method, data.with_reward(data.action - 2 - 3 * (10 * (state[:-1] - 0.6)).sigmoid()))
    cost = 1 + 3 * (10 * (GRID - 0.6)).sigmoid()
    assert method.policy(GRID).all()
    assert_close(method(GRID)[:, 1], -cost - 9 * cost.mean(), rtol=0.05, atol=0)


def test_lc_mpi_keeps_to_the_actions_that_were_taken():
    data = logs(torch.randint(1, 3, (500,)))
    path = lc_mpi(Polynomial([0], [1], 1), data, gamma=0.9, n_actions=3, penalties=[0.1, 0.01])
    assert [method.act([0.5]) for method in path] == [1, 1]


@pytest.mark.parametrize("kind", [SARSA, TD, TDC])
def test_steps_through_logs_do_not_prefer_an_absent_action_until_it_turns_up(kind):
    method = kind(Constant(1), gamma=0.5, n_actions=3)
    for _ in range(3):
        method.update(logs(torch.randint(1, 3, (300,))))
    assert method.act([0.5]) == 1
    method.update(logs(torch.randint(3, (300,))))
    assert method.act([0.5]) == 0


@pytest.mark.parametrize("features", [partial(TileCoding, [0], [1], 6, 4), partial(RBFGrid, [0], [1], 12)])
@pytest.mark.parametrize("kind", [SARSA, TD, TDC])
def test_nor_do_they_prefer_an_action_where_the_logs_never_took_it(kind, features):
    """Action 0 costs 2 and is logged only below 0.4. Action 1 costs 1, so it is best everywhere, and worth −2."""
    method = kind(features(), gamma=0.5, n_actions=2)
    for _ in range(8 if kind is TDC else 3):  # gradient TD is slower
        state = torch.rand(601).double()
        data = logs(((torch.rand(600) < 0.5) | (state[:-1] > 0.4)).long(), state)
        shuffled = data.with_reward(data.action.double() - 2)[torch.randperm(600)]  # so SARSA has no next action
        method.update(shuffled)
    assert method.policy(GRID[(GRID - 0.4).abs() > 0.1]).all()  # at the edge, action 0 is tried but slow to learn
    assert_close(method(GRID)[:, 1], torch.full_like(GRID, -2), rtol=0.05, atol=0)
    assert not method.exploring_policy(GRID[GRID > 0.6]).any()  # loops still seek what is untried


def test_an_update_keeps_what_fit_knew_of_untried_actions():
    state = torch.rand(1001).double()
    data = logs(((torch.rand(1000) < 0.5) | (state[:-1] > 0.4)).long(), state)
    method = SARSA(RBFGrid([0], [1], 12), gamma=0.5)
    method.fit(data.with_reward(data.action.double() - 2 - 3 * (state[:-1] > 0.6)))
    method.update(data.with_reward(data.action.double() - 2)[:1])
    assert method.policy(GRID).all()


def test_greedy_play_still_explores_by_optimism():
    method, tried = SARSA(Constant(1), gamma=0.5, n_actions=3), []
    for _ in range(3):
        tried.append(int(method.policy([[0.5]])))
        method.update(logs(torch.full((20,), tried[-1])).with_reward(-torch.ones(20).double()))
    assert tried == [0, 1, 2]


def test_a_state_that_is_never_left_gets_the_best_constant_value():
    data = Transitions(state=[0, 1], next_state=[1, 2], reward=[-1, -1], terminated=[0, 0])
    method = LSTD(one_hot(3), gamma=0.9)
    method.fit(data)
    assert method([0, 1, 2]).tolist() == pytest.approx([-10] * 3)


def test_evaluating_a_policy_where_it_has_no_data_is_reported():
    state = torch.randint(4, (401,))
    data, method = logs(torch.randint(2, (400,)) * (state[:-1] < 2), state), LSTD(OneHot(4), gamma=0.9, n_actions=2)
    with pytest.warns(RuntimeWarning, match=r"in [45]\d% of the successors .* never tried"):
        method.fit(data, lambda state: torch.ones(len(state)))


@pytest.mark.parametrize(
    "make", [partial(FittedQ, torch.cos), partial(SARSA, torch.cos), GPRL, KBRL, AdaptiveQ, ValuePursuit]
)
@pytest.mark.parametrize("ids", [(4711, 104711), (0, 900)])
def test_sparse_action_ids_are_refused(make, ids):
    method = make(gamma=0.9)
    with pytest.raises(ValueError, match=f"2 distinct values up to {ids[1]:,}.*number them from 0"):
        method.fit(logs(torch.tensor(ids).repeat(250)))
    assert method.spaces is None


def test_so_are_too_many_actions_unless_only_state_values_are_learned():
    data = logs(torch.arange(5000))
    with pytest.raises(ValueError, match="5,000: the limit is 4,096"):
        LSTD(torch.cos, gamma=0.9, n_actions=5000).fit(data)
    method = LSTD(Constant(1), gamma=0.5)
    method.fit(data)
    assert method([0.5]).item() == pytest.approx(-4999)
