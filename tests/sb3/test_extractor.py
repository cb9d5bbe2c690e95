import copy
import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn
from torch.testing import assert_close

from tests.sb3.tasks import Bandit, build, layers
from torchvfa.sb3 import AdaptCallback, RBFExtractor, RefitCallback

X = torch.linspace(-0.9, 0.9, 50)[:, None]
Q = torch.tensor([1, -1]) * (6 * X).sin()
MISDECLARED = {
    "right": {},
    "outside": {"center": 30, "size": 5},
    "unbounded and far": {"center": 1000, "size": 50, "bound": np.inf},
    "unbounded and tiny": {"size": 1e-4, "bound": np.inf},
    "loose": {"bound": 30},
    "very loose": {"center": 3, "bound": 1e6},
}


def extractors(model):
    return {name: part for name, part in model.policy.named_modules() if isinstance(part, RBFExtractor)}


@pytest.mark.parametrize("units", [16, 64])
@pytest.mark.parametrize("task", MISDECLARED)
def test_dqn_learns_with_no_callback_whatever_the_space_declares(task, units):
    env = Bandit(**MISDECLARED[task])
    settings = {"learning_rate": 0.05, "gradient_steps": 25, "batch_size": 64, "exploration_final_eps": 1}
    model = build(DQN, env, {"net_arch": []}, {"capacity": 64, "units": units}, **settings).learn(400)
    assert (model.q_net(env.center + env.size * X) - Q).abs().mean() < 0.15
    assert_close(*(part.state_dict() for part in extractors(model).values()), rtol=0, atol=0)


@pytest.mark.parametrize("task", MISDECLARED)
def test_the_callbacks_build_on_units_where_the_data_are(task):
    env = Bandit(**MISDECLARED[task])
    model = build(DQN, env, {"net_arch": []}, {"capacity": 32, "units": 8}, exploration_final_eps=1)
    model.learn(400, callback=[AdaptCallback(every=100, growth=4), RefitCallback(every=100, prior=1e-4, shared=0)])
    assert (model.q_net(env.center + env.size * X) - Q).abs().mean() < 0.1


@pytest.mark.parametrize(
    ("algorithm", "policy", "options"),
    [
        (SAC, {}, {}),
        (SAC, {"share_features_extractor": True}, {}),
        (TD3, {}, {}),
        (TD3, {"share_features_extractor": True}, {}),
        (PPO, {"share_features_extractor": False}, {}),
        (A2C, {}, {"n_steps": 5}),
    ],
)
def test_under_vec_normalize_units_cover_the_states_and_targets_agree(algorithm, policy, options):
    env = VecNormalize(make_vec_env("MountainCarContinuous-v0"))
    options = options | ({} if algorithm in (PPO, A2C) else {"batch_size": 128, "gradient_steps": 4})
    model = build(algorithm, env, policy, {"capacity": 128, "units": 32}, **options).learn(300)
    states = torch.randn(500, 2)
    features = {name: part(states) for name, part in extractors(model).items()}
    assert min((each.amax(1) > 0.05).float().mean() for each in features.values()) > 0.8
    for name, layer in layers(model).items():
        assert_close(layer.state_dict(), layers(model)[name.replace("_target", "")].state_dict())


@pytest.mark.parametrize("algorithm", [DQN, SAC])
def test_with_a_callback_units_stay_on_the_raw_states_while_the_statistics_of_vec_normalize_change(algorithm):
    env = VecNormalize(make_vec_env("MountainCar-v0" if algorithm is DQN else "MountainCarContinuous-v0"))
    model = build(algorithm, env, extractor={"units": 16})
    raw = torch.tensor([-1.2, -0.07]) + torch.rand(100, 2) * torch.tensor([1.8, 0.14])
    before = {name: part(raw) for name, part in extractors(model).items()}
    model.learn(300, callback=RefitCallback(every=1000) if algorithm is DQN else AdaptCallback(every=1000))
    env.clip_obs = np.inf
    seen = torch.as_tensor(env.normalize_obs(raw.numpy()))
    assert_close({name: part(seen) for name, part in extractors(model).items()}, before, rtol=0, atol=1e-4)


@pytest.mark.parametrize("task", MISDECLARED)
def test_the_skip_connection_standardises_by_the_observations_in_the_target_and_after_loading_too(task):
    env = Bandit(**MISDECLARED[task])
    settings = {"batch_size": 128, "target_update_interval": 1, "learning_starts": 200}
    model = build(DQN, env, extractor={"skip": True}, **settings).learn(400)
    model.save(file := io.BytesIO())
    for extractor in *extractors(model).values(), *extractors(DQN.load(file, device="cpu")).values():
        scores = extractor(env.center + env.size * X)[:, -1:] / 0.3
        assert_close(scores, 3**0.5 * X, rtol=0, atol=0.25)  # uniform on (−1, 1) has a variance of a third


def test_units_follow_observations_that_move_on():
    env = Bandit(bound=np.inf)
    model = build(PPO, env, extractor={"capacity": 32, "units": 8}).learn(300)
    env.center, near = 20, model.policy.features_extractor(X)
    extractor = model.learn(1000).policy.features_extractor
    assert extractor(20 + X).amax(1).min() > 0.3
    assert_close(extractor(X), near)


def test_calls_on_a_loaded_model_move_no_unit_and_nor_does_a_narrow_start():
    build(DQN, Bandit(), extractor={"units": 16}).save(file := io.BytesIO())
    model = DQN.load(file, Bandit(size=1e-3), device="cpu")
    before = copy.deepcopy(model.q_net.features_extractor.state_dict())
    model.q_net(100 * torch.randn(1000, 1))
    model.predict(100 * np.ones((1000, 1)))
    assert_close(model.learn(600).q_net.features_extractor.state_dict(), before, rtol=0, atol=0)


def test_a_model_that_starts_from_anothers_weights_goes_its_own_way():
    first, second = (build(PPO, Bandit(center, bound=np.inf), extractor={"units": 8}) for center in (10, -10))
    second.set_parameters(first.get_parameters())
    second.learn(400), first.learn(400)
    assert first.policy.features_extractor(10 + X).amax(1).min() > 0.3
    assert second.policy.features_extractor(-10 + X).amax(1).min() > 0.3


def test_its_state_is_a_scaling_and_a_layer_and_nothing_else():
    centers, active = torch.randn(4, 1), torch.tensor([True, True, False, True])
    state = {"shift": torch.tensor([5.0]), "scale": torch.tensor([2.0]), "layer.centers": centers}
    extractor = RBFExtractor(Bandit().observation_space, 4)
    extractor.load_state_dict(state | {"layer.inverse_widths": torch.ones(4, 1), "layer.active": active})
    assert_close(extractor(X), (-0.5 * ((X - 5) / 2 - centers.T) ** 2).exp() * active)


def test_an_encoder_must_give_vectors():
    with pytest.raises(ValueError, match=r"a vector for each observation, got shape \(2, 2, 2\)"):
        RBFExtractor(gym.spaces.Box(0, 255, (1, 4, 4), np.uint8), encoder=nn.Conv2d(1, 2, 3))


@pytest.mark.parametrize(
    "space",
    [
        gym.spaces.Box(np.float32([-1.2, -0.07]), np.float32([0.6, 0.07])),
        gym.spaces.Box(np.float32([1000, 3]), np.float32([1001, 3])),
        gym.spaces.Box(0, 255, (1, 2, 2), np.uint8),
        gym.spaces.Discrete(5),
        gym.spaces.MultiDiscrete([2, 3]),
        gym.spaces.MultiBinary(3),
    ],
)
def test_the_first_units_cover_the_space(space):
    env = gym.wrappers.TransformObservation(Bandit(), lambda _: space.sample(), space)
    q_net, batch = (
        build(DQN, env, extractor={"capacity": 64, "units": 64}).q_net,
        gym.vector.utils.batch_space(space, 100),
    )
    batch.seed(0)
    features = q_net.extract_features(torch.as_tensor(batch.sample()), q_net.features_extractor)
    assert features.amax(1).min() > 0.2
    assert features.std(0).max() > 0.1


def test_the_largest_float_counts_as_no_bound():
    largest = np.finfo(np.float32).max
    assert RBFExtractor(gym.spaces.Box(-largest, largest, (2,)))(torch.randn(100, 2)).std(0).max() > 0.1
