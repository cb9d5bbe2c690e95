import copy
import functools
import os
import pickle

import gymnasium as gym
import numpy as np
import pytest
import scipy.linalg
import torch
import torch.multiprocessing as mp
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.testing import assert_close

from tests.methods.contract import AWKWARD
from tests.test_exporting import run_onnx
from tests.training.test_trajectory_td import events, train
from torchvfa import Transitions, collect, evaluate, export, load, save
from torchvfa.data import Collector
from torchvfa.distributed import leave_process_group
from torchvfa.envs import LinearQuadratic
from torchvfa.methods import AdaptiveActorCritic, AdaptiveQ, default_agent
from torchvfa.training import TrajectoryTD

LQ = "torchvfa/LinearQuadratic-v0"


def small(**options):
    return AdaptiveActorCritic(**{"gamma": 0.9, "capacity": 16, "sweeps": 2} | options)


def trained(agent, env, steps):
    with Collector(env, seed=0, grid_points=0) as collector:
        agent.bind(collector.spaces)
        while collector.steps < steps:
            agent.update(collector.collect(agent.exploring_policy, steps=agent.round_steps))
    return agent


@functools.cache
def pendulum():
    return collect("Pendulum-v1", steps=240, seed=0, grid_points=0)


def updated(data=None):
    agent = small()
    agent.update(pendulum() if data is None else data)
    return agent


def test_the_regulators_gain_is_that_of_scipys_riccati_solver():
    env, root = LinearQuadratic(), 0.9**0.5
    a, b = root * env.dynamics, root * env.controls
    curvature = scipy.linalg.solve_discrete_are(a, b, np.eye(6), np.eye(3))
    assert_close(env.best_gain(0.9), np.linalg.solve(np.eye(3) + b.T @ curvature @ b, b.T @ curvature @ a))


def test_it_nears_the_riccati_solution_in_any_units():
    scale, shift = np.logspace(-3, 3, 6), 1000.0
    box = gym.spaces.Box(-np.inf, np.inf, (6,), np.float64)
    env = gym.wrappers.TransformObservation(gym.make(LQ), lambda state: scale * (state + shift), box)
    env = gym.wrappers.RescaleAction(env, np.array([0, -1e4, 5.0]), np.array([1e-3, 1e4, 6]))
    env = gym.wrappers.TransformReward(env, lambda reward: 1e6 * reward)
    agent, gain = trained(AdaptiveActorCritic(capacity=48), env, 2500), env.unwrapped.best_gain()
    best = evaluate(lambda state: -gain @ state, LQ, episodes=5).mean()
    assert 0.99 < evaluate(agent, env, episodes=5).mean() / 1e6 / best < 1.1


class Cliff(gym.Env):
    """Pays for being far to the right, where a fall ends the episode, and drifts that way ever faster."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (1,), np.float64), gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-0.5, 0.5, 1)
        return self.x, {}

    def step(self, action):
        self.x = 1.1 * self.x + 0.3 * action
        return self.x, 2 + self.x[0], abs(self.x[0]) > 1, False, {}


def test_it_goes_near_a_cliff_and_not_over_it():
    env = gym.wrappers.TimeLimit(Cliff(), 100)
    returns = evaluate(trained(AdaptiveActorCritic(capacity=24), env, 1500), env, episodes=5)
    assert returns.min() > 240  # staying in the middle earns 200, and no policy earns 300


def test_while_rewards_ignore_the_state_it_acts_for_them_and_explores_beyond_them():
    agent, task = AdaptiveActorCritic(capacity=48), "MountainCarContinuous-v0"
    agent.update(collect(task, steps=500, seed=0, grid_points=0))
    assert agent.searching
    assert agent.act([-0.5, 0.0]) == pytest.approx([0], abs=1e-6)
    assert agent([-0.5, 0.0]).item() == pytest.approx(0, abs=1e-3)
    assert evaluate(trained(agent, task, 3000), task, episodes=2).min() > 85
    assert not agent.searching


def test_a_fit_improves_on_a_noisy_log_and_keeps_to_a_steady_one():
    def log(policy):
        return collect(gym.make(LQ, states=2, actions=1), policy, steps=600, seed=0, grid_points=0)

    env, agent = gym.make(LQ, states=2, actions=1), small(sweeps=6, capacity=8)
    best = evaluate(lambda state: -env.unwrapped.best_gain(0.9) @ state, env, episodes=5).mean()
    assert agent.fit(log(None))["policy/converged"]
    assert evaluate(agent, env, episodes=5).mean() > 1.25 * best
    steady = log(lambda state: 0.1 * state[:, :1].tanh())
    agent.fit(steady)
    assert (agent.policy(steady.state) - steady.action_vector).abs().mean() < 0.02


def test_acting_takes_any_shape_and_agrees_everywhere():
    agent, state = updated(), pendulum().state[:6]
    actions, values = agent.policy(state), agent(state)
    assert (actions.shape, values.shape, values.dtype) == ((6, 1), (6,), torch.float64)
    assert actions.std() > 0.01
    assert agent.policy(state[:0]).shape == (0, 1)
    assert_close(agent.policy(state.view(2, 3, 3)), actions.view(2, 3, 1))
    assert_close(agent.decide(state.double()), (actions, values))
    assert all(agent.act(row) in gym.spaces.Box(-2, 2) for row in state.numpy())
    assert_close(np.array([agent.act(row) for row in state.tolist()]), actions.float().numpy())
    assert_close(np.array(agent.act_on_each(list(state.numpy()))), actions.float().numpy())
    assert_close(torch.tensor(agent.policy.choose(state[0].numpy())), actions[0].float())


def test_a_matrix_of_actions_with_a_fixed_entry_keeps_its_shape_and_bounds():
    box = gym.spaces.Box(np.float32([[-1, 0], [2, 5]]), np.float32([[1, 3], [2, 6]]))
    env = gym.wrappers.TransformAction(gym.make(LQ, actions=4), np.ravel, box)
    assert trained(small(), env, 500).act(np.ones(6)) in box


def test_copies_and_files_go_on_learning_alike(tmp_path):
    data = collect(LQ, steps=150, seed=0, grid_points=0)
    agent, state = updated(data), data.state
    save(agent, tmp_path / "agent.pt")
    copies = [load(tmp_path / "agent.pt"), copy.deepcopy(agent), pickle.loads(pickle.dumps(agent))]
    for seed, other in enumerate([agent, *copies]):
        torch.manual_seed(seed)
        other.update(data)
        assert torch.equal(other(state), agent(state))
        assert torch.equal(other.exploring_policy(state), agent.exploring_policy(state))


def test_it_learns_and_acts_on_another_device(device):
    data = collect(gym.wrappers.TimeLimit(Cliff(), 100), steps=200, seed=0, grid_points=0)
    agent = small().to(device)
    agent.update(data)
    assert agent.exploring_policy(data.state.to(device)).device.type == device.type
    assert_close(agent.policy(data.state), agent.cpu().policy(data.state), rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", [kind for kind in AWKWARD if kind != "an action never taken"])
def test_awkward_data_give_finite_values_and_actions(kind):
    regular = collect(gym.make(LQ, states=2, actions=1), steps=120, seed=0, grid_points=0)
    data = Transitions(**AWKWARD[kind](regular).columns(), spaces=regular.spaces)
    agent = updated(data)
    agent.update(data)
    assert agent(data.state).abs().max() <= 2 * data.reward.abs().max() / (1 - agent.gamma)
    assert agent.policy(data.state).isfinite().all()


def test_data_from_a_grid_teach_it_as_vectors():
    data = collect("Pendulum-v1", steps=100, seed=0)
    indices = Transitions(**data.columns() | {"action_vector": None}, spaces=data.spaces)
    assert torch.equal(updated(data)(data.state), updated(indices)(data.state))


def test_what_it_cannot_do_is_named_and_changes_nothing():
    with pytest.raises(ValueError, match="Box of real actions, got Discrete"):
        updated(collect("CartPole-v1", steps=5))
    with pytest.raises(ValueError, match="at most 512 coordinates"):
        updated(collect(gym.make(LQ, states=513), steps=2, grid_points=0))
    agent, state = updated(), pendulum().state
    before = agent(state)
    with pytest.raises(ValueError, match="cannot evaluate"):
        agent.fit(pendulum(), agent.policy)
    with pytest.raises(ValueError, match="these are continuous"):
        agent.act([0, 0, 0], action_mask=[True])
    with pytest.raises(ValueError, match="NaN"):
        agent.act([0, 0, np.nan])
    assert torch.equal(agent(state), before)


def test_it_is_the_default_for_real_actions_that_have_no_grid():
    whole = gym.wrappers.TransformAction(gym.make(LQ), np.float64, gym.spaces.Box(-3, 3, (3,), np.int64))
    assert type(default_agent("Pendulum-v1")) is type(default_agent(pendulum())) is AdaptiveActorCritic
    assert type(default_agent("Pendulum-v1", grid_points=3)) is AdaptiveQ
    assert type(default_agent(collect("Pendulum-v1", steps=5))) is type(default_agent(whole)) is AdaptiveQ


def test_a_resumed_run_is_the_unbroken_one(tmp_path):
    def loop():
        return TrajectoryTD(small(), "Pendulum-v1", round_steps=130, seed=0)

    whole, resumed = loop(), loop()
    train(whole, max_steps=3)
    train(loop(), max_steps=2).save_checkpoint(tmp_path / "run.ckpt")
    train(resumed, tmp_path / "run.ckpt", max_steps=3)
    assert torch.equal(resumed.latest.action_vector, whole.latest.action_vector)
    assert torch.equal(resumed.method(pendulum().state), whole.method(pendulum().state))


def test_a_vector_environment_explores_each_copy_apart_and_draws_pictures(tmp_path):
    loop = TrajectoryTD(small(), gym.make_vec("Pendulum-v1", 3), steps=300, seed=0)
    trainer = train(loop, logger=True, max_epochs=-1, default_root_dir=tmp_path)
    correlations = loop.latest.action_vector.view(3, 100).corrcoef()
    assert correlations.triu(1).abs().max() < 0.5
    assert any("policy" in tag for tag in events(trainer.log_dir).Tags()["images"])


def train_one_rank(rank, port, folder):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    loop = TrajectoryTD(small(), "Pendulum-v1", steps=200, seed=0)
    train(loop, devices=2, strategy="ddp", max_epochs=-1)
    torch.save([loop.method(pendulum().state), loop.latest.action_vector], folder / f"{rank}.pt")
    leave_process_group()


def test_two_ranks_explore_apart_and_learn_the_same(tmp_path):
    mp.start_processes(train_one_rank, (LightningEnvironment().main_port, tmp_path), nprocs=2, start_method="fork")
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_close(first, second, rtol=0, atol=0)
    assert first[0].std() > 0
    assert first[1].view(2, 100).corrcoef()[0, 1].abs() < 0.5


def test_an_exported_program_gives_its_actions_and_values(tmp_path):
    agent, state = updated(), pendulum().state.float()
    expected = [agent.policy(state).float(), agent(state).float()]
    export(agent, tmp_path / "policy.onnx")
    assert_close(run_onnx(tmp_path / "policy.onnx", state=state), expected, rtol=1e-3, atol=1e-3)
