import gymnasium as gym
import numpy as np
import pytest
import torch

from tests.methods.contract import MethodContract, changed
from tests.methods.kernel import dense
from tests.methods.kernel.dense import GAMMA, assert_equal, gaussian, queries
from tests.methods.truth.suite import Bound, Truth
from torchvfa import Transitions, collect
from torchvfa.data import Spaces, evaluate
from torchvfa.envs import ChainWalk, collect_uniform
from torchvfa.methods import GPRL, KLSPI, KernelModel
from torchvfa.nn import GaussianKernel, MaternKernel, StateActionKernel


class TestKLSPI(MethodContract):
    truth = Truth(KLSPI, slow=True)

    def make(self, **options):
        return KLSPI(GaussianKernel([1.5, 4.0]), **{"gamma": 0.9, "max_centers": 20} | options)


class TestGPRL(MethodContract):
    truth = Truth(
        GPRL,
        slow=True,
        bounds={
            "*/noisy rewards": Bound("the sampling error of rewards whose noise is as large as they are", value=0.15),
            "*/finite/partly explored": Bound(
                "its model is smooth in the action, and its error there reaches every value", value=0.2
            ),
        },
    )

    def make(self, **options):
        return GPRL(**{"gamma": 0.9, "max_centers": 30} | options)


def test_klspi_finds_the_optimal_action_values_of_a_chain():
    model, method = ChainWalk(8).model, KLSPI(GaussianKernel(0.5), gamma=GAMMA, noise=0)
    method.fit(model.transitions())
    assert_equal(method(model.states), model.optimal_action_values(gamma=GAMMA), 1e-7)


def test_one_evaluation_of_klspi_is_the_kernel_model():
    data, kernel = dense.episodes([15, 20], [True, False], step=0.7), GaussianKernel(0.5)
    method = KLSPI(kernel, gamma=GAMMA, noise=0.2, tolerance=0)
    model = KernelModel(kernel, gamma=GAMMA, reward_noise=0.2, transition_noise=0.2, n_actions=2)
    data = changed(data, next_state=data.state.roll(-1, 0))  # so that both have the same centres to reach
    for each in (method, model):
        each.fit(data, lambda state: state[:, 0] > 0)
    assert_equal(method(queries()), model(queries()))


def test_klspi_balances_the_pendulum_with_its_defaults():
    method = KLSPI(gamma=0.95)
    method.fit(collect("torchvfa/Balance-v0", steps=800, seed=5))
    assert evaluate(method, "torchvfa/Balance-v0", episodes=3, max_steps=300).tolist() == [0, 0, 0]  # a fall pays −1


def test_klspi_finds_a_kink_that_the_uniform_policy_s_values_lack():
    state, action = np.linspace(-1, 1, 400), np.arange(400) % 2
    columns = {"reward": (2 * action - 1) * state, "next_state": 0.9 * state, "terminated": np.zeros(400)}
    method = KLSPI(gamma=0.95)
    method.fit(Transitions(state=state, action=action, **columns))
    truth = torch.from_numpy(np.abs(state) / (1 - 0.9 * 0.95))  # the uniform policy's V is zero, and its Q is linear
    assert (method(state).amax(1) - truth).norm() < 0.1 * truth.norm()


def test_gprl_solves_for_the_values_at_its_support_states():
    data = dense.smooth_task(60)
    method = GPRL(GaussianKernel(0.8), gamma=GAMMA, noise=0.1)
    method.fit(data)
    outcome = method.dynamics(data.state, torch.zeros(60, 1).double())
    spread = 0.64 + outcome.variance.numpy()[:, None]
    offsets = (outcome.mean[:, None] - data.state).numpy()
    w = (np.sqrt(0.64 / spread) * np.exp(-0.5 * offsets**2 / spread)).prod(2)
    noisy = np.linalg.inv(gaussian(data.state, data.state, 0.8) + 0.1 * np.eye(60))
    support_values = np.linalg.solve(np.eye(60) - GAMMA * w @ noisy, outcome.reward.numpy())
    assert_equal(method(queries()), gaussian(queries(), data.state, 0.8) @ noisy @ support_values)


def test_gprl_learns_the_dynamics_and_their_noise():
    method, state = GPRL(gamma=GAMMA, max_centers=50), torch.tensor([[0.5, -0.5]]).double()
    method.fit(dense.smooth_task(600))
    outcome = method.dynamics(state, torch.zeros(1, 1).double())
    assert_equal(outcome.mean, 0.8 * state, 0.06)
    assert outcome.variance[0].tolist() == pytest.approx([0.09, 0.09], rel=0.2)
    assert float(outcome.reward) == pytest.approx(0.75, abs=0.05)


def test_gprl_finds_the_linear_quadratic_regulator_between_its_grid_actions():
    spaces = Spaces.from_gymnasium(gym.spaces.Box(-2, 2), gym.spaces.Box(-1, 1))
    state, index = np.linspace(-1.5, 1.5, 150), np.arange(150) % 5
    action = spaces.action_grid[index, 0]
    columns = {"reward": -(state**2) - action**2, "terminated": np.zeros(150), "spaces": spaces}
    method = GPRL(GaussianKernel(1.5), gamma=GAMMA, noise=1e-4)
    method.fit(Transitions(state=state, action=index, next_state=0.8 * state + action, **columns))
    curvature = 0.0
    for _ in range(100):  # Riccati's equation
        curvature = 1 + 0.64 * GAMMA * curvature / (1 + GAMMA * curvature)
    gain, at = 0.8 * GAMMA * curvature / (1 + GAMMA * curvature), np.linspace(-1, 1, 9)
    assert_equal(method.best_actions(at)[:, 0], -gain * at, 0.03)
    assert_equal(method.state_values(at), -curvature * at**2, 0.08)
    action = method.act(np.float32([0.5]))
    assert action in gym.spaces.Box(-1, 1)
    assert action == pytest.approx([-gain / 2], abs=0.03)


def test_gprl_solves_mountain_car_from_500_transitions():
    method = GPRL(gamma=0.99)
    method.fit(collect_uniform("MountainCar-v0", steps=500, seed=11))
    assert evaluate(method, "MountainCar-v0", episodes=2).min() > -200


def test_kernels_that_a_method_cannot_use_are_refused():
    with pytest.raises(TypeError, match="GaussianKernel"):
        GPRL(MaternKernel(), gamma=GAMMA)
    with pytest.raises(ValueError, match="kernel on states"):
        KLSPI(StateActionKernel(GaussianKernel(), GaussianKernel(1)), gamma=GAMMA)
