import pytest
import torch
from torch.testing import assert_close

from tests.methods.contract import MethodContract, swing_up
from tests.methods.random_process import all_states, exact_q, leaning_policy, random_process
from tests.methods.truth.suite import Truth
from torchvfa import Transitions, load, save
from torchvfa.methods import InterpolatedQ
from torchvfa.nn import Multilinear, NearestNeighbor, Shepard


def grid():
    return Multilinear([-3.2, -8], [3.2, 8], 5)


def bell(state, points):
    return torch.exp(-torch.cdist(state, points).square())


class TestInterpolatedQ(MethodContract):
    truth = Truth(InterpolatedQ)

    def make(self, **options):
        return InterpolatedQ(**{"gamma": 0.9} | options)


class TestOnAGrid(MethodContract):
    def make(self, **options):
        return InterpolatedQ(**{"gamma": 0.9, "interpolator": grid()} | options)


class TestOnGivenPoints(MethodContract):
    def make(self, **options):
        return InterpolatedQ(**{"gamma": 0.9, "interpolator": NearestNeighbor(grid().basis, scale=[1, 2])} | options)


@pytest.mark.parametrize("similarity", [None, bell])
def test_single_row_batches_follow_the_per_sample_rule(similarity):
    data, weights = swing_up(), grid()
    theta, visits = torch.full((25, 3), 2.0, dtype=torch.float64), torch.zeros(25, 3, dtype=torch.float64)
    for x, a, r, y in zip(data.state.double(), data.action, data.reward, data.next_state, strict=True):
        s = weights(x) if similarity is None else bell(x[None], weights.basis)[0]
        step = (s / (s + 0.1 * visits[:, a])).nan_to_num()
        theta[:, a] += step * (r + 0.9 * (weights(y) @ theta).max() - theta[:, a])
        visits[:, a] += s
    method = InterpolatedQ(gamma=0.9, interpolator=grid(), similarity=similarity, batch_size=1, initial_value=2)
    method.update(data[:100])
    method.update(data[100:])
    assert_close(method.weights, theta)


@pytest.mark.parametrize(
    ("similarity", "denoise", "bound"),
    [
        (None, False, 0.02),
        (bell, False, 0.02),
        (None, True, 0.04),  # this values the greedy policy of noisy estimates, which is a little below the best
    ],
)
def test_updates_approach_what_fit_finds(similarity, denoise, bound):
    data = swing_up(600)
    online, direct = (
        InterpolatedQ(
            gamma=0.7, interpolator=Shepard(data.state[::40]), similarity=similarity, batch_size=32, denoise=denoise
        )
        for _ in range(2)
    )
    direct.fit(data)
    online.update(data[torch.randperm(len(data)).repeat(70)])
    assert (online.weights - direct.weights).abs().mean() < bound * direct.weights.abs().mean()


@pytest.mark.parametrize("policy", [None, leaning_policy])
def test_default_updates_converge_on_one_hot_states(policy):
    data, method = random_process("one-hot"), InterpolatedQ(gamma=0.8, initial_value=10)
    for _ in range(40):
        method.update(data[torch.randperm(10 * len(data)) % len(data)], policy)
    assert_close(method(all_states("one-hot")), exact_q(0.8, policy and policy(all_states())), rtol=0, atol=0.1)


def test_points_are_added_where_new_data_fall_up_to_the_limit():
    data, method = swing_up(2000), InterpolatedQ(gamma=0.9, max_points=150)
    left, right = data[data.state[:, 0] < 0], data[data.state[:, 0] > 0]
    first = method.update(left[:300])["basis/n_active"]
    early = method.interpolator.basis.clone()
    assert first < method.update(right)["basis/n_active"] == method.update(data)["basis/n_active"] == 150
    assert torch.equal(method.interpolator.basis[:first], early)
    assert (method.interpolator.basis[first:, 0] > 0).all()


def test_a_loaded_method_goes_on_as_the_original_does(tmp_path):
    method = InterpolatedQ(gamma=0.9)
    method.update(swing_up())
    save(method, tmp_path / "method.pt")
    loaded = load(tmp_path / "method.pt")
    for each in (method, loaded):
        each.update(swing_up(seed=1))
    assert torch.equal(loaded.weights, method.weights)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"interpolator": Multilinear(0, 1, 3)}, "1 coordinates, and the states have 2"),
        ({"similarity": lambda state, points: -bell(state, points)}, "non-negative"),
        ({"similarity": lambda state, points: 0 * bell(state, points)}, "similarity.*zero"),
    ],
)
def test_parts_that_do_not_fit_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        InterpolatedQ(gamma=0.9, **options).fit(swing_up())


def test_stencils_too_large_for_memory_are_refused():
    state, zeros = torch.zeros(200_000, 16), torch.zeros(200_000)
    data = Transitions(state=state, action=zeros, reward=zeros, next_state=state, terminated=zeros)
    with pytest.raises(MemoryError, match="65,536 points each"):
        InterpolatedQ(gamma=0.9, interpolator=Multilinear([0] * 16, [1] * 16, 2)).fit(data)


def test_a_first_episode_that_settles_does_not_warp_the_states_for_good():
    def moves(state):
        zeros = torch.zeros(len(state) - 1)
        return Transitions(state=state[:-1], next_state=state[1:], action=zeros, reward=zeros, terminated=zeros)

    method = InterpolatedQ(gamma=0.9)
    method.update(moves(0.8 ** torch.arange(41.0)))
    assert method.interpolator.warp.bends
    method.update(moves(torch.linspace(-1, 1, 400)))
    assert not method.interpolator.warp.bends
