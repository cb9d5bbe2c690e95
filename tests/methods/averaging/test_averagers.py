"""What both averaging methods promise."""

import pytest
import torch
from torch.testing import assert_close

from tests.methods.contract import changed, swing_up
from tests.methods.random_process import ENCODINGS, all_states, exact_q, leaning_policy, one_row, random_process
from torchvfa import Transitions
from torchvfa.methods import KBRL, DivergenceError, InterpolatedQ

pytestmark = pytest.mark.parametrize("averager", [InterpolatedQ, KBRL])


def fitted(averager, data, policy=None, gamma=0.95):
    method = averager(gamma=gamma)
    method.fit(data, policy)
    return method


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("gamma", [0.0, 0.95, 1.0])
def test_a_finite_task_is_solved_exactly(averager, encoding, gamma):
    method = fitted(averager, random_process(encoding), gamma=gamma)
    assert_close(method(all_states(encoding)), exact_q(gamma))


def test_a_given_policy_is_evaluated(averager):
    method = fitted(averager, random_process(), leaning_policy)
    assert_close(method(all_states()), exact_q(0.95, leaning_policy(all_states())))


@pytest.mark.parametrize(("terminated", "value"), [(True, 1.0), (False, 10_000.0)])
def test_only_termination_stops_bootstrapping(averager, terminated, value):
    assert fitted(averager, one_row(terminated=terminated), gamma=0.9999)([0.0]).item() == pytest.approx(value)


def test_an_action_without_data_is_neither_chosen_nor_bootstrapped_from(averager):
    # Action 0 pays well in state 0 and was never tried in state 1, where action 1 loops at a cost.
    data = Transitions(
        state=[0, 0, 1, 1], action=[0, 1, 1, 1], reward=[5, 0, -1, -1], next_state=[1] * 4, terminated=[0] * 4
    )
    method = fitted(averager, data, gamma=0.9)
    assert method.act([1]) == 1
    assert_close(method([0]), torch.tensor([-4.0, -9.0], dtype=torch.float64))


def test_values_stay_within_what_the_rewards_allow_far_from_the_data(averager):
    data = swing_up()
    values = fitted(averager, data)(torch.cat([data.state, 1e3 * data.state]))
    assert data.reward.min() / 0.05 <= values.min() < values.max() <= data.reward.max() / 0.05


def test_the_units_of_the_states_do_not_matter(averager):
    def convert(state):
        return state.double() * torch.tensor([1e3, 1e-3]) + torch.tensor([5e4, -7.0])

    data = swing_up()
    other = changed(data, state=convert(data.state), next_state=convert(data.next_state))
    assert_close(fitted(averager, other)(other.state), fitted(averager, data)(data.state), rtol=1e-5, atol=1e-5)


def test_endless_undiscounted_reward_is_an_error(averager):
    with pytest.raises(DivergenceError, match="Lower gamma"):
        fitted(averager, one_row(terminated=False), gamma=1.0)


def test_data_without_actions_are_refused(averager):
    with pytest.raises(ValueError, match="action column"):
        fitted(averager, changed(swing_up(), action=None))
