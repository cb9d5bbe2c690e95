import pytest
import torch
from torch.testing import assert_close

from tests.adapt.test_directional import random_network, random_points
from torchvfa import Transitions, collect
from torchvfa.functional import Bounds
from torchvfa.methods.actor_critic.experience import (
    best_constant_action,
    plausible_values,
    recent_sample,
    rollout_length,
)
from torchvfa.methods.actor_critic.frame import Frame
from torchvfa.methods.actor_critic.imagination import Rollouts, imagine
from torchvfa.methods.actor_critic.improvement import Tether, ascent_direction
from torchvfa.methods.actor_critic.model import Experience, Simulator, WorldModel

GAMMA, LAM = 0.9, 0.7


def random_world():
    """Any model at all, and a record whose ranges are too wide to clip what it imagines."""
    world = WorldModel(4, 2)
    world.dynamics, world.ending = random_network(8, 5), random_network(4, 1)
    world.dynamics.mix_outputs(0.1 * torch.diag(torch.tensor([1.0, 1, 1, 0, 5])))
    world.ending.mix_outputs(torch.tensor([[0.3]]))
    world.final_reward.linear[-1] = -2
    path, reward, rows = torch.randn(41, 4), torch.randn(40), torch.arange(40)
    path[:, -1], path[30, :-1], path[31, :-1] = 1, 50, -50
    reward[30:34] = torch.tensor([50, -50, 50, -50])
    ended = (rows == 32) | (rows == 33)
    data = Experience(path[:-1], torch.rand(40, 2) - 0.5, reward, path[1:], ended, rows < 32, torch.ones(40))
    return Simulator(world, data), data


def test_the_recorded_actions_give_the_recorded_trajectory_whatever_the_model():
    simulator, data = random_world()
    rows = torch.arange(10)
    points = data.points[rows]
    for _ in range(5):
        points, reward, _ = simulator.step(points, data.action[rows], rows)
        assert_close(points, data.next_points[rows], rtol=0, atol=1e-4)
        assert_close(reward, data.reward[rows], rtol=0, atol=1e-4)
        rows = simulator.following[rows]


def test_returns_and_gradients_agree_with_the_recursion_and_its_finite_differences():
    (simulator, data), actor, critic = random_world(), random_network(4, 2), random_network(4, 1)
    actor.mix_outputs(0.05 * torch.eye(2))
    rows, noise = torch.arange(6), 0.05 * torch.randn(3, 6, 2)

    def lambda_return(points, rows, noise):
        points, reward, _ = simulator.step(points, actor(points).tanh() + noise[0], rows)
        ending, value = simulator.model.ending(points)[:, 0].sigmoid(), critic(points)[:, 0]
        if len(noise) > 1:
            value = (1 - LAM) * value + LAM * lambda_return(points, rows + 1, noise[1:])
        return -2 * ending + (1 - ending) * (reward + GAMMA * value)

    options = {"gamma": GAMMA, "lam": LAM, "bounds": Bounds(-1e9, 1e9)}
    rollouts = imagine(simulator, actor, critic, data.points[rows], rows, noise, **options)
    for t, (points, returns, ascent) in enumerate(
        zip(rollouts.points.chunk(3), rollouts.returns.chunk(3), rollouts.ascent.chunk(3), strict=True)
    ):
        assert_close(returns, lambda_return(points, rows + t, noise[t:]))
        for coordinate in range(2):
            shift = torch.zeros_like(noise[t:])
            shift[0, :, coordinate] = 0.005
            high, low = (lambda_return(points, rows + t, noise[t:] + sign * shift) for sign in (1, -1))
            assert_close(ascent[:, coordinate], (high - low) / 0.01, rtol=0.01, atol=2e-3)
    assert rollouts.ascent.abs().mean() > 0.05


def test_an_ending_is_remembered_when_the_data_no_longer_show_one():
    simulator, data = random_world()
    later = Simulator(simulator.model, data._replace(terminated=torch.zeros_like(data.terminated)))
    assert_close(later.endings(data.points), simulator.endings(data.points))
    assert later.endings(data.points)[0].mean() > 0.1


def test_a_change_of_frame_leaves_the_models_predictions_alone():
    frame, world = Frame(3), WorldModel(4, 1)
    state = torch.randn(200, 3).double() @ torch.randn(3, 3).double()
    frame.fit(state, torch.ones(200))
    world.dynamics = random_network(6, 5)
    world.dynamics.mix_outputs(0.1 * torch.diag(torch.tensor([1.0, 1, 1, 0, 1])))

    def predictions():
        points = frame(state)
        outputs = world.dynamics(torch.cat([torch.ones(200, 2), points], 1))
        return (points + outputs[:, :-1]) @ torch.linalg.lstsq(points, state.float()).solution, outputs[:, -1]

    before = predictions()
    world.substitute(frame.fit(state * torch.tensor([1, 3, 0.5]) + 1, torch.rand(200)))
    assert_close(predictions(), before, rtol=1e-3, atol=1e-3)


def walk(reward, terminated=None):
    state = torch.arange(len(reward) + 1.0)[:, None]
    ended = torch.zeros(len(reward)) if terminated is None else terminated
    return Transitions(state=state[:-1], next_state=state[1:], reward=reward, terminated=ended)


def test_rewards_that_ignore_the_state_are_told_from_one_rare_prize():
    action = 2 * torch.rand(500, 2) - 1
    reward = 1 - (action[:, 0] - 0.3).square() - action[:, 1].abs()
    best, value = best_constant_action(walk(reward), action)
    assert_close(best, torch.tensor([0.3, 0]), rtol=0, atol=1e-6)
    assert value == pytest.approx(1, abs=1e-4)
    assert best_constant_action(walk(reward + 0.01 * (torch.arange(500) == 7)), action) is None


def test_one_bonus_does_not_promise_another_at_every_step():
    bounds = plausible_values(walk(1 + 100.0 * (torch.arange(2000) == 1000)), 0.99)
    assert bounds.low == pytest.approx(100)
    assert 200 < bounds.high < 1000  # the best return is 200, and the rewards alone would allow 10,100


def test_samples_keep_their_order_and_favour_the_newer_transitions():
    data, generator = collect("torchvfa/LinearQuadratic-v0", steps=5010, seed=0), torch.Generator().manual_seed(0)
    sample = recent_sample(data, 1000, generator, evenly=False)
    assert 950 < len(sample) <= 1000
    assert sample.continues.double().mean() > 0.95
    assert (sample.episode.diff() >= 0).all()
    assert sample.episode.median() > 30


@pytest.mark.parametrize(("angle", "expected"), [(0.001, 16), (0.13, 10), (1.0, 6)])
def test_rollouts_are_longer_where_the_time_step_is_shorter(angle, expected):
    phase = angle * torch.arange(7000.0)  # a sinusoid changes by `angle` standard deviations a step
    state = torch.stack([1e4 * phase.sin(), 1e-4 * phase.cos(), torch.ones(7000)], 1)
    data = Transitions(state=state[:-1], next_state=state[1:], reward=phase[1:], terminated=torch.zeros(6999))
    assert rollout_length(data, 16) == expected
    assert rollout_length(data, 2) == 2


@pytest.mark.parametrize(("best", "least", "most"), [(0.01, 0.001, 0.01), (1.0, 0.05, 0.15)])
def test_the_actor_takes_full_steps_far_from_the_best_action_and_does_not_pass_it(best, least, most):
    noise, zeros = 0.02 * torch.randn(4000, 1), torch.zeros(4000, 1)
    ascent = -50 * (noise - best)  # of a return that is quadratic in the action
    rollouts = Rollouts(zeros, torch.ones(4000), zeros, zeros, zeros, zeros, zeros, ascent, noise)
    assert least < Tether().changes(rollouts, ascent_direction(rollouts)).mean() < most


def test_rare_collisions_do_not_hide_an_actions_dead_zone():
    points, action = random_points(3000, 2), 2 * torch.rand(3000, 1) - 1
    effect = 0.1 * action[:, 0].round()  # with a dead zone from -0.5 to 0.5
    collisions = 3 * torch.randn(3000) * (torch.rand(3000) < 0.01)
    change = torch.stack([effect + collisions, 0.1 * points[:, 0].sin(), torch.zeros(3000)], 1)
    never = torch.zeros(3000, dtype=torch.bool)
    data = Experience(points, action, points[:, 1].square(), points + change, never, never, torch.ones(3000))
    world, generator = WorldModel(3, 1), torch.Generator().manual_seed(0)
    for _ in range(3):
        world.fit(data, torch.eye(3).double(), 32, generator)
    step, rows = Simulator(world, data).step, torch.arange(3000)
    on, off = (step(points, torch.full_like(action, level), rows)[0][:, 0] for level in (0.25, -0.25))
    assert (on - off).abs().median() < 0.025  # a linear fit has 0.056
