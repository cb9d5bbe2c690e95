import copy
import importlib
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn
from torch.testing import assert_close

from torchvfa.nn import AdaptiveRBF
from torchvfa.sb3 import AdaptCallback, RBFExtractor, RefitCallback

OFF_POLICY = {"learning_starts": 50, "train_freq": 50, "gradient_steps": 2, "buffer_size": 500, "batch_size": 16}


class Bandit(gym.Env):
    """One step, with a reward of sin 6x for action 0 and its negative for action 1."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.x, {}

    def step(self, action):
        return self.x, float((1 - 2 * action) * np.sin(6 * self.x[0])), True, False, {}


def with_dict_observations():
    env = gym.make("CartPole-v1")
    space = gym.spaces.Dict(state=gym.spaces.Box(-np.inf, np.inf, (2, 2)), side=gym.spaces.Discrete(2))
    return gym.wrappers.TransformObservation(env, lambda x: {"state": x.reshape(2, 2), "side": int(x[0] > 0)}, space)


def build(algorithm, env, policy=None, extractor=None, name="MlpPolicy", **options):
    extractor = {"capacity": 16, "units": 2} | (extractor or {})
    policy = {"features_extractor_class": RBFExtractor, "features_extractor_kwargs": extractor, "net_arch": [8]} | (
        policy or {}
    )
    settings = {PPO: {"n_steps": 100, "batch_size": 100, "n_epochs": 1}, A2C: {"n_steps": 100}}.get(
        algorithm, OFF_POLICY
    )
    return algorithm(name, env, policy_kwargs=policy, seed=0, device="cpu", **settings | options)


MODELS = {
    "DQN": lambda: build(DQN, "CartPole-v1", tau=0.1, target_update_interval=10),
    "DQN, n-step and normalised": lambda: build(DQN, VecNormalize(make_vec_env("CartPole-v1", 2)), n_steps=3),
    "DQN, dict": lambda: build(DQN, with_dict_observations(), name="MultiInputPolicy"),
    "DQN, encoder": lambda: build(DQN, "CartPole-v1", extractor={"encoder": nn.Linear(4, 3), "train_units": True}),
    "PPO": lambda: build(PPO, "Pendulum-v1"),
    "PPO, separate": lambda: build(PPO, "CartPole-v1", {"share_features_extractor": False, "net_arch": []}),
    "A2C": lambda: build(A2C, "Pendulum-v1"),
    "SAC": lambda: build(SAC, "Pendulum-v1"),
    "SAC, shared": lambda: build(SAC, "Pendulum-v1", {"share_features_extractor": True}),
    "TD3, shared": lambda: build(TD3, "Pendulum-v1", {"share_features_extractor": True}),
}


def layers(model):
    modules = model.policy.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, AdaptiveRBF)}


@pytest.mark.parametrize("name", MODELS)
def test_layers_grow_with_their_targets_and_a_saved_model_acts_the_same(name, tmp_path):
    model = MODELS[name]()
    callbacks = [AdaptCallback(every=100), *[RefitCallback(every=150, sweeps=2)] * isinstance(model, DQN)]
    model.learn(300, callback=callbacks)
    for path, layer in layers(model).items():
        online = layers(model)[path.replace("_target", "")]
        assert layer.n_active > 2
        assert torch.equal(layer.active, online.active)
        assert_close(layer.centers, online.centers, rtol=0, atol=0.01)
    model.save(tmp_path / "model")
    loaded, observations = (
        type(model).load(tmp_path / "model", device="cpu"),
        gym.vector.utils.batch_space(model.observation_space, 50).sample(),
    )
    assert_close(loaded.policy.state_dict(), model.policy.state_dict(), rtol=0, atol=0)
    assert np.array_equal(*(each.predict(observations, deterministic=True)[0] for each in (model, loaded)))


@pytest.mark.parametrize("shared", [False, True])
def test_growth_changes_neither_the_actor_nor_the_critics_of_sac(shared):
    model = build(SAC, "Pendulum-v1", {"share_features_extractor": shared}, gradient_steps=0)
    state, action, before = torch.randn(20, 3), torch.randn(20, 1), copy.deepcopy(model.policy)
    model.learn(200, callback=AdaptCallback(every=200))
    assert all(layer.n_active == 3 for layer in layers(model).values())
    assert_close(
        *(
            [p.actor(state, True), p.critic(state, action), p.critic_target(state, action)]
            for p in (model.policy, before)
        )
    )


@pytest.mark.parametrize("helped", [False, True])
def test_dqn_learns_with_the_callbacks_and_without_them(helped):
    if helped:
        model = build(DQN, Bandit(), {"net_arch": []}, exploration_final_eps=1)
        model.learn(500, callback=[AdaptCallback(every=50), RefitCallback(every=50, prior=1e-3)])
    else:
        model = build(
            DQN,
            Bandit(),
            {"net_arch": []},
            {"units": 16},
            learning_rate=0.05,
            gradient_steps=20,
            exploration_final_eps=1,
        )
        model.learn(500)
    x = torch.linspace(-0.9, 0.9, 50)[:, None]
    assert (model.q_net(x) - torch.tensor([1, -1]) * (6 * x).sin()).abs().mean() < 0.12


def test_any_dqn_can_be_refitted():
    model = DQN("MlpPolicy", Bandit(), seed=0, exploration_final_eps=1, device="cpu", **OFF_POLICY)
    model.learn(300, callback=RefitCallback(every=300, prior=1e-8))
    x = torch.linspace(-0.9, 0.9, 50)[:, None]
    assert (model.q_net_target(x) - torch.tensor([1, -1]) * (6 * x).sin()).abs().mean() < 0.05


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


def test_a_callback_on_the_wrong_model_says_so():
    with pytest.raises(ValueError, match="features_extractor_class"):
        DQN("MlpPolicy", Bandit(), buffer_size=10).learn(1, callback=AdaptCallback())
    with pytest.raises(TypeError, match="works with DQN, got PPO"):
        build(PPO, Bandit()).learn(1, callback=RefitCallback())


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "stable_baselines3", None)
    monkeypatch.delitem(sys.modules, "torchvfa.sb3")
    with pytest.raises(ImportError, match=r'pip install "torchvfa\[sb3\]"'):
        importlib.import_module("torchvfa.sb3")
