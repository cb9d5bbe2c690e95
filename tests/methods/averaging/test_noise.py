"""A maximum over noisy means must not pass for value."""

import numpy as np
import pytest
import torch

from torchvfa import Transitions
from torchvfa.methods import KBRL, InterpolatedQ

both = pytest.mark.parametrize("averager", [InterpolatedQ, KBRL])

RNG = np.random.default_rng(0)
X, ACTION, NOISE = RNG.random(1501), RNG.integers(2, size=1500), RNG.normal(size=1500)
GRID = np.linspace(0.02, 0.98, 49)


def fitted(averager, reward, **options):
    method = averager(gamma=0.99, **options)
    method.fit(Transitions(state=X[:-1], next_state=X[1:], action=ACTION, reward=reward, terminated=np.zeros(1500)))
    return method


@both
@pytest.mark.parametrize("reward", [NOISE, X[:-1]], ids=["noisy rewards", "noisy transitions"])
def test_actions_that_are_alike_are_worth_the_mean_reward(averager, reward):
    def excess(**options):
        return float(fitted(averager, reward, **options)(X[:, None]).amax(1).mean()) - reward.mean() / 0.01

    sampling_error = reward.std() / np.sqrt(1500) / 0.01
    assert abs(excess()) < 3 * sampling_error < excess(denoise=False)


@both
def test_a_real_difference_survives_the_noise(averager):
    method = fitted(averager, (2 * ACTION - 1) * np.sin(9 * X[:-1]) + NOISE)
    assert (method.policy(GRID[:, None]).numpy() == (np.sin(9 * GRID) > 0)).mean() > 0.9
    assert float(method(X[:, None]).amax(1).mean()) == pytest.approx(100 * np.abs(np.sin(9 * X)).mean(), rel=0.15)


@both
def test_data_without_noise_are_left_as_they_are(averager):
    state, values = RNG.random((600, 2)), []
    columns = {"action": ACTION[:600], "reward": np.sin(9 * state.sum(1)), "terminated": np.zeros(600)}
    for denoise in (False, True):
        method = averager(gamma=0.9, denoise=denoise)
        method.fit(Transitions(state=state, next_state=0.9 * state, **columns))
        values.append(method(state))
    assert torch.equal(*values)


def updated(states, reward_of, *, gamma, masked=False, **options):
    """The mean of V after 12,000 independent transitions, whose rewards have standard normal noise."""
    rng, n = np.random.default_rng(1), 12_000
    x, action = rng.integers(4, size=n + 1) / 3 if states == "finite" else rng.random(n + 1), rng.integers(3, size=n)
    mask = np.tile([True, True, True, False], (n, 1)) if masked else None
    columns = {"reward": reward_of(x[:-1], action) + rng.normal(size=n), "action_mask": mask, "next_action_mask": mask}
    data = Transitions(state=x[:-1], next_state=x[1:], action=action, terminated=np.zeros(n), **columns)
    method = InterpolatedQ(gamma=gamma, max_points=40, batch_size=48, **options)
    method.update([data[start : start + 3000] for start in range(0, n, 3000)])
    return float(method(x[:500, None])[:, :3].amax(1).mean())


@pytest.mark.parametrize(("states", "gamma"), [("finite", 0.99), ("continuous", 0.95)])
def test_update_values_actions_that_are_alike_at_the_mean_reward(states, gamma):
    sampling_error = 1 / np.sqrt(12_000) / np.sqrt(1 - gamma) / (1 - gamma) / 2  # of a mean over the recent transitions
    value, plain = (updated(states, lambda x, a: 0, gamma=gamma, denoise=denoise) for denoise in (True, False))
    assert abs(value) < sampling_error < plain / 2


@pytest.mark.parametrize("masked", [False, True])
def test_update_keeps_a_real_difference_and_reads_no_illegal_action(masked):
    value = updated("continuous", lambda x, action: (action == (x > 0.5)) - 2, gamma=0.8, masked=masked)
    assert value == pytest.approx(-1 / (1 - 0.8), rel=0.1)
