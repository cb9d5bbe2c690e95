import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from torch.testing import assert_close

from torchvfa import Exploration, Transitions, collect, evaluate
from torchvfa.data import Collector
from torchvfa.methods import AdaptiveQ, FittedQ
from torchvfa.nn import Constant

CLOCK = spaces.Box(0, 9, (1, 1))
OBSERVATIONS = {  # the space, how it shows the time, and how to read the time from flat states
    "Box": (CLOCK, lambda clock: clock, lambda state: state[:, 0]),
    "Discrete": (spaces.Discrete(10, start=5), lambda clock: int(clock.item()) + 5, lambda state: state.argmax(1)),
    "Dict": (spaces.Dict(b=CLOCK, a=spaces.Discrete(2)), lambda clock: {"b": clock, "a": 1}, lambda s: s.sum(1) - 1),
    "Tuple": (spaces.Tuple([spaces.MultiBinary(2), CLOCK]), lambda clock: (np.ones(2, "i1"), clock), lambda s: s[:, 2]),
}
ACTIONS = {
    "Discrete": (spaces.Discrete(3, start=-7), [-7, -6, -5]),
    "Box": (spaces.Box(2, 4, (1,)), [2, 2.5, 3, 3.5, 4]),
}


class Clock(gym.Env):
    """Shows the time and pays the action. It terminates at random, and is truncated at time 4."""

    def __init__(self, observations="Box", actions="Discrete", reuse=False):
        self.observation_space, self.action_space = OBSERVATIONS[observations][0], ACTIONS[actions][0]
        self.kind, self.reuse, self.clock = observations, reuse, np.zeros((1, 1), np.float32)

    def show(self):
        return OBSERVATIONS[self.kind][1](self.clock if self.reuse else self.clock.copy())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock[:] = 0
        return self.show(), {}

    def step(self, action):
        assert action in self.action_space
        self.clock += 1
        return self.show(), float(np.sum(action)), self.np_random.random() < 0.2, self.clock.item() == 4, {}


def make(mode, vector=SyncVectorEnv, **options):
    return vector([functools.partial(Clock, **options)] * 3, autoreset_mode=mode) if mode else Clock(**options)


def check(data, observations="Box", actions="Discrete"):
    time, next_time = (OBSERVATIONS[observations][2](side).long() for side in (data.state, data.next_state))
    assert torch.equal(next_time, time + 1)
    assert data.reward.tolist() == [ACTIONS[actions][1][index] for index in data.action]
    assert data.terminated.any()
    assert data.truncated[next_time == 4].all()
    assert torch.equal(data.continues[:-1], time[1:] > 0)
    assert len(data.episode.unique()) == (time == 0).sum() == (~data.continues).sum()


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("observations", OBSERVATIONS)
@pytest.mark.parametrize("actions", ACTIONS)
def test_every_row_is_a_true_transition(mode, observations, actions):
    data = collect(make(mode, observations=observations, actions=actions), steps=101, seed=0)
    assert len(data) == 101
    check(data, observations, actions)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("mode", AutoresetMode)
def test_processes_give_the_rows_of_a_loop(mode):
    env = make(mode, AsyncVectorEnv)
    try:
        assert_close(collect(env, steps=50, seed=0).columns(), collect(make(mode), steps=50, seed=0).columns())
    finally:
        env.close()


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
@pytest.mark.parametrize("observations", ["Box", "Dict"])
def test_an_environment_may_reuse_its_observation_buffer(mode, observations):
    env = make(mode, functools.partial(SyncVectorEnv, copy=False), observations=observations, reuse=True)
    check(collect(env, steps=60, seed=0), observations)


def test_natively_vectorised_cart_pole_follows_its_dynamics():
    data = collect(gym.make_vec("CartPole-v1", 4), steps=501, seed=0)
    assert len(data) == 501
    assert_close(data.next_state[:, ::2], data.state[:, ::2] + 0.02 * data.state[:, 1::2])
    assert torch.equal(data.terminated, data.next_state[:, 2].abs() > np.radians(12))
    assert (data.reward == 1).all()


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP])
def test_seeds_decide_the_rows(mode):
    first, again, other = (collect(make(mode), steps=60, seed=seed) for seed in (0, 0, 1))
    assert_close(first.columns(), again.columns())
    assert not torch.equal(first.action, other.action)
    assert not torch.equal(first.terminated, other.terminated)
    assert len(collect(make(mode), steps=1)) == 1


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_policies_see_the_state_that_they_act_in(mode):
    data = collect(make(mode), lambda state: state[:, 0] % 3, steps=60, seed=0)
    assert torch.equal(data.action, data.state[:, 0].long() % 3)
    assert data.action_probability is None


def test_probabilities_are_followed_and_recorded():
    chances = torch.tensor([0.75, 0, 0.25], dtype=torch.float64)
    data = collect(make(AutoresetMode.SAME_STEP), lambda state: chances.expand(len(state), 3), steps=1500, seed=0)
    assert_close(data.action.bincount().double() / 1500, chances, rtol=0.15, atol=0)
    assert torch.equal(data.action_probability, chances[data.action])


def test_exploration_takes_its_share_of_the_steps():
    data = collect(Clock(), lambda state: [0], steps=1500, seed=0, exploration=Exploration(0.3))
    assert (data.action != 0).double().mean() == pytest.approx(0.2, abs=0.03)


def test_instalments_and_a_restored_collector_go_on_with_the_episode():
    def policy(state):
        return [[0.5, 0.5]]

    first, second = Collector("CartPole-v1", seed=0), Collector("CartPole-v1", seed=9)
    head = first.collect(policy, steps=47)
    second.load_state_dict(first.state_dict())
    joined = Transitions.cat([head, second.collect(policy, steps=53)], renumber=False)
    assert_close(joined.columns(), collect("CartPole-v1", policy, steps=100, seed=0).columns())


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_returns_and_ids_carry_over_between_instalments(mode):
    collector, returns, parts = Collector(make(mode, actions="Box"), seed=0), [], []
    for _ in range(12):
        parts.append(collector.collect(steps=1000, episodes=2))
        returns += collector.returns
    data = Transitions.cat(parts, renumber=False)
    ended = data.episode[data.terminated | (data.next_state[:, 0] == 4)]
    assert collector.episodes == len(ended) >= 24
    assert sorted(returns) == sorted(data.reward[data.episode == episode].sum().item() for episode in ended)


def test_evaluation_sums_the_rewards_of_seeded_episodes():
    assert evaluate(lambda _: 1, "MountainCar-v0", episodes=2).tolist() == [-200, -200]
    assert evaluate(lambda _: 1, "MountainCar-v0", episodes=1, max_steps=7).tolist() == [-7]
    lengths = [min((np.random.default_rng(seed).random(50) < 0.2).argmax() + 1, 4) for seed in range(3, 9)]
    assert evaluate(lambda _: -5, Clock(), episodes=6, seed=3).tolist() == [-5 * length for length in lengths]


def test_bad_environments_and_policies_are_named():
    with pytest.raises(ValueError, match="env must be the id"):
        collect("Nowhere-v0", steps=1)
    with pytest.raises(ValueError, match="policy's output.*0 to 2, got 3"):
        collect(Clock(), lambda state: [3], steps=1)
    with pytest.raises(ValueError, match="env returned invalid data: reward"):
        collect(gym.wrappers.TransformReward(Clock(), lambda reward: np.nan), steps=3)


class OffTheGrid(AdaptiveQ):
    def act(self, observation):
        return 0.7 * super().act(observation)


@pytest.mark.parametrize(
    ("task", "kind"),
    [*((task, AdaptiveQ) for task in ("CartPole-v1", "FrozenLake-v1", "Blackjack-v1")), ("Pendulum-v1", OffTheGrid)],
)
def test_episodes_played_side_by_side_match_those_played_in_turn(task, kind):
    method = kind()
    method.update(collect(task, steps=300, seed=0))
    options = {"episodes": 27, "seed": 5, "max_steps": 30}
    assert torch.equal(evaluate(method, task, **options), evaluate(method.act, gym.make(task), **options))


def clock_with(**members):
    return type("Mistaken", (Clock,), members)()


@pytest.mark.parametrize("run", [lambda env: collect(env, steps=5), lambda env: evaluate(lambda _: -7, env)])
@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"reset": lambda self, seed: np.zeros(2)}, r"reset must return \(observation, info\)"),
        ({"reset": lambda self, seed: (0.0, 0.0)}, r"reset must return \(observation, info\)"),
        ({"step": lambda self, action: (self.show(), 0.0, False, {})}, "step must return .* terminated, truncated"),
        ({"step": lambda self, action: None}, "step must return .* got None"),
    ],
)
def test_an_environment_with_another_api_is_told_which_is_needed(run, members, message):
    with pytest.raises(TypeError, match=message):
        run(clock_with(**members))


def test_usual_mix_ups_name_their_cause():
    with pytest.raises(TypeError, match="as its observation_space"):
        collect(gym.Env(), steps=1)
    with pytest.raises(TypeError, match="agent must be a module or a function, got str"):
        evaluate("CartPole-v1", AdaptiveQ())
    with pytest.raises(TypeError, match="env must be an id.* got AdaptiveQ"):
        collect(AdaptiveQ(), steps=1)
    with pytest.raises(IndexError, match=r"batch of states, as a tensor of shape \(1, 4\)"):
        collect("CartPole-v1", lambda observation: int(observation[2] > 0), steps=1)


def test_action_masks_may_be_an_attribute():
    assert (
        collect(clock_with(action_masks=np.array([False, True, False])), steps=20, seed=0).action.tolist() == [1] * 20
    )


def test_a_method_and_its_policy_stand_for_each_other_and_take_dict_observations():
    env, method = Clock("Dict"), FittedQ(Constant(3), gamma=0.0)
    method.fit(collect(env, steps=200, seed=0))  # the reward is the action, so the last one is best
    assert collect(env, method, steps=10, seed=0).action.tolist() == [2] * 10
    assert_close(evaluate(method.policy, env), evaluate(lambda _: -5, env))
    assert_close(method({"b": [[3.0]], "a": 1}), torch.tensor([-7.0, -6, -5]).double(), atol=0.05, rtol=0)
    for wrong in ({"a": 1}, [3.0, 1]):
        with pytest.raises(ValueError, match="observation must lie in Dict"):
            method.act(wrong)
