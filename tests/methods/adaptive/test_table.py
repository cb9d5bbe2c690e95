import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import find_highest_version
from gymnasium.spaces import Discrete
from torch.testing import assert_close

from tests.methods.adaptive.test_adaptive_q import learn
from tests.methods.contract import changed
from torchvfa import Transitions, collect, evaluate, load, save
from torchvfa.data import Spaces
from torchvfa.methods import LSTD, AdaptiveQ

CLIFF, TAXI = (f"{name}-v{find_highest_version(None, name)}" for name in ("CliffWalking", "Taxi"))


def test_it_finds_the_exact_values_along_the_cliff():
    q = learn(CLIFF, 10_000, gamma=0.9)(torch.eye(48))
    assert_close(q[24:36].amax(1), -(1 - 0.9 ** torch.arange(12.0, 0, -1).double()) / 0.1)


def test_it_learns_the_taxi_from_every_start_and_is_small_once_saved(tmp_path):
    save(learn(TAXI, 15_000), tmp_path / "method.pt")
    assert evaluate(load(tmp_path / "method.pt"), TAXI, episodes=100).min() >= 3  # the farthest start's optimum
    assert (tmp_path / "method.pt").stat().st_size < 5_000_000  # the rows alone would take 120 MB


def test_it_solves_the_stochastic_model_of_its_rows_however_they_are_split(device):
    data, method = collect("FrozenLake-v1", steps=20_000, seed=0), AdaptiveQ(gamma=0.9, memory=10).to(device)
    method.update([data[:7], data[7:9000], data[9000:]])
    state, action, successor = data.state.argmax(1).numpy(), data.action.numpy(), data.next_state.argmax(1).numpy()
    counts, q = np.zeros((16, 4)), np.zeros((16, 4))
    np.add.at(counts, (state, action), 1)
    for _ in range(250):
        targets, q = data.reward.numpy() + 0.9 * q.max(1)[successor] * ~data.terminated.numpy(), np.zeros((16, 4))
        np.add.at(q, (state, action), targets / counts[state, action])
    assert_close(method(torch.eye(16)).numpy(), q)


def test_without_a_discount_an_early_hope_does_not_live_on_in_a_loop():
    method = AdaptiveQ(gamma=1)
    method.update(moves((0, 0, 0, 0, 0), (0, 1, 1, 3, 1)))
    method.update(moves((0, 1, 0, 3, 1)))
    assert method(torch.eye(4))[0].tolist() == pytest.approx([0.5, 0.5])


class Lock(gym.Env):
    """Only one action of two leads on from each of 120 states, and the other leads back to the first."""

    observation_space, action_space = Discrete(121), Discrete(2)

    def __init__(self, cost):
        self.cost, self.code = cost, np.random.default_rng(0).integers(2, size=120)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        self.state = self.state + 1 if action == self.code[self.state] else 0
        return self.state, float(self.state == 120) - self.cost, self.state == 120, False, {}


@pytest.mark.parametrize("cost", [0, 1])
def test_it_opens_a_lock_that_random_play_never_would(cost):
    env = gym.wrappers.TimeLimit(Lock(cost), 300)
    assert evaluate(learn(env, 65_000), env, episodes=1).item() == 1 - 120 * cost


def moves(*rows):
    state, action, reward, successor, terminated = torch.tensor(rows).T
    eye, spaces = torch.eye(4), Spaces.from_gymnasium(Discrete(4), Discrete(2))
    columns = {"action": action, "reward": reward, "terminated": terminated}
    return Transitions(state=eye[state], next_state=eye[successor], spaces=spaces, **columns)


def test_a_state_where_the_logs_break_off_is_no_goal():
    method = AdaptiveQ()
    method.fit(moves((0, 0, -1, 2, 0), (0, 1, -1, 1, 0), (1, 0, -1, 3, 1)))
    assert method.act(0) == 1
    assert method(torch.eye(4))[0, 1].item() == pytest.approx(-1.99)


def test_exploration_makes_a_detour_to_an_untried_action_and_is_not_trapped_by_it():
    method = AdaptiveQ()
    method.fit(moves((0, 0, 5, 3, 1), (0, 1, -1, 1, 0), (1, 0, -1, 3, 1)))
    assert method.act(0) == 0
    assert method.exploring_policy(torch.eye(4)[[0, 1, 1]]) == [1, 1, 0]
    method.update(moves((1, 1, -1, 3, 1)))
    assert method.exploring_policy(torch.eye(4)[:1]) == [0]


def test_rows_that_are_not_one_hot_are_refused():
    data = moves((0, 0, 5, 3, 1))
    with pytest.raises(ValueError, match="next_state must hold one-hot rows"):
        AdaptiveQ().fit(changed(data, next_state=torch.ones(1, 4), spaces=data.spaces))


def test_it_evaluates_a_policy_as_lstd_does_on_one_hot_features(device):
    data, table = collect("FrozenLake-v1", steps=5000, seed=0), AdaptiveQ(gamma=0.9).to(device)
    lstd = LSTD(lambda state: state, gamma=0.9, n_actions=4, ridge=1e-13)
    for method in (table, lstd):
        method.fit(data, lambda state: state.argmax(1) % 2 + 1)
    assert lstd(data.state).max() > 0.3
    assert_close(table(data.state), lstd(data.state))


def test_from_logs_it_takes_no_action_that_they_never_took():
    data = collect(CLIFF, lambda state: torch.randint(2, (len(state),)) * 2 + 1, steps=300, seed=0)
    method = AdaptiveQ()
    method.fit(data)
    assert (method.policy(data.state) == 3).all()  # the only other one falls off the cliff


def test_an_image_is_refused():
    image, zeros = np.zeros((2, 96 * 96)), np.zeros(2)
    with pytest.raises(ValueError, match="at most 4,096 variables, got 9,216"):
        AdaptiveQ().fit(Transitions(state=image, action=zeros, reward=zeros, next_state=image, terminated=zeros))
