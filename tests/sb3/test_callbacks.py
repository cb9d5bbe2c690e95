import copy
import importlib
import io
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.testing import assert_close

from tests.sb3.tasks import OFF_POLICY, Bandit, Decay, Log, build, layers
from torchvfa.sb3 import AdaptCallback, RefitCallback, recipe
from torchvfa.sb3.dashboard import subject_of


def with_dict_observations():
    env = gym.make("CartPole-v1")
    space = gym.spaces.Dict(state=gym.spaces.Box(-np.inf, np.inf, (2, 2)), side=gym.spaces.Discrete(2))
    return gym.wrappers.TransformObservation(env, lambda x: {"state": x.reshape(2, 2), "side": int(x[0] > 0)}, space)


MODELS = {
    "DQN": lambda: build(DQN, "CartPole-v1", tau=0.1, target_update_interval=10),
    "DQN, n-step and normalised": lambda: build(DQN, VecNormalize(make_vec_env("CartPole-v1", 2)), n_steps=3),
    "DQN, dict": lambda: build(DQN, with_dict_observations(), name="MultiInputPolicy"),
    "DQN, encoder": lambda: build(DQN, "CartPole-v1", extractor={"encoder": nn.Linear(4, 3), "train_units": True}),
    "PPO": lambda: build(PPO, "Pendulum-v1"),
    "PPO, separate": lambda: build(PPO, "CartPole-v1", {"share_features_extractor": False, "net_arch": []}),
    "PPO, skip": lambda: build(PPO, "CartPole-v1", {"net_arch": []}, {"skip": True}),
    "PPO, dict": lambda: build(PPO, with_dict_observations(), name="MultiInputPolicy"),
    "A2C, short rollouts": lambda: build(A2C, "Pendulum-v1", n_steps=5),
    "SAC": lambda: build(SAC, "Pendulum-v1"),
    "SAC, shared": lambda: build(SAC, "Pendulum-v1", {"share_features_extractor": True}),
    "TD3, shared": lambda: build(TD3, "Pendulum-v1", {"share_features_extractor": True}),
}


@pytest.mark.parametrize("name", MODELS)
def test_layers_grow_with_their_targets_and_a_saved_model_acts_the_same(name, tmp_path):
    model = MODELS[name]()
    callbacks = [AdaptCallback(every=100), RefitCallback(every=150, sweeps=2)]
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


def test_any_dqn_can_be_refitted():
    model = DQN("MlpPolicy", Bandit(), seed=0, exploration_final_eps=1, device="cpu", **OFF_POLICY)
    model.learn(300, callback=RefitCallback(every=300, prior=1e-8))
    x = torch.linspace(-0.9, 0.9, 50)[:, None]
    assert (model.q_net_target(x) - torch.tensor([1, -1]) * (6 * x).sin()).abs().mean() < 0.05


def test_the_first_refit_of_a_dqn_does_not_depend_on_how_small_the_rewards_are():
    def values(size):
        env = gym.wrappers.TransformReward(Bandit(), lambda reward: size * reward)
        model = build(
            DQN, env, {"net_arch": []}, {"units": 16}, learning_starts=299, gradient_steps=0, exploration_final_eps=1
        )
        return model.learn(300, RefitCallback(every=300)).q_net(X) / size

    assert values(1.0).std() > 0.3
    assert_close(values(1e-4), values(1.0), rtol=0, atol=1e-4)


X = torch.linspace(-0.8, 0.8, 20)[:, None]


def linear(algorithm, env, **options):
    return algorithm("MlpPolicy", env, policy_kwargs={"net_arch": []}, gamma=0.9, seed=0, device="cpu", **options)


class Advantages(BaseCallback):
    """Keeps what each update is about to learn from."""

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        buffer = self.model.rollout_buffer
        self.columns = [column.copy() for column in (buffer.values, buffer.advantages, buffer.returns)]
        self.states = buffer.observations[..., 0].copy()


@pytest.mark.parametrize("algorithm", [PPO, A2C])
def test_an_on_policy_critic_gets_the_true_values_through_time_limits(algorithm):
    model = linear(algorithm, make_vec_env(Decay, 4), n_steps=16, learning_rate=0)
    model.learn(320, callback=[RefitCallback(every=320, prior=1e-9), seen := Advantages()])
    assert_close(model.policy.predict_values(X), X / 0.28, rtol=0, atol=1e-4)
    truth = seen.states / 0.28
    assert_close(seen.columns, [truth, 0 * truth, truth], rtol=0, atol=1e-4)


@pytest.mark.parametrize("env", ["CartPole-v1", "FrozenLake-v1"])
def test_a_refit_that_changes_nothing_gives_the_models_own_advantages(env):
    envs = make_vec_env(env, 3, env_kwargs={"max_episode_steps": 12})
    model = PPO("MlpPolicy", envs, n_steps=50, batch_size=150, n_epochs=1, seed=0, device="cpu")
    callbacks = [own := Advantages(), RefitCallback(every=300, prior=1e12), rewritten := Advantages()]
    log = Log(model)
    model.learn(300, callback=callbacks)
    assert log["refit/count"] == [(300, 1)]
    assert_close(rewritten.columns, own.columns, rtol=0, atol=1e-5)


@pytest.mark.parametrize("n_steps", [1, 2])
@pytest.mark.parametrize("algorithm", [SAC, TD3])
def test_both_critics_and_their_targets_get_the_true_values(algorithm, n_steps):
    entropy = {"ent_coef": 0.5} if algorithm is SAC else {}
    model = linear(algorithm, Decay(), n_steps=n_steps, **OFF_POLICY | entropy | {"gradient_steps": 0})
    bonus = 0.0
    if algorithm is SAC:  # the same Gaussian in every state, so the entropy adds a constant
        for parameter in model.actor.parameters():
            nn.init.zeros_(parameter)
        discount, log_probability = 0.9**n_steps, model.actor.action_log_prob(torch.zeros(10**5, 1))[1]
        bonus = -0.5 * log_probability.mean().item() * discount / (1 - discount)
        assert bonus > 1
    model.learn(500, callback=RefitCallback(every=100, prior=1e-9, sweeps=100))
    for values in *model.critic(X, 0 * X), *model.critic_target(X, 0 * X):
        assert_close(values, X / 0.28 + bonus, rtol=0, atol=0.1 * bonus + 1e-3)


@pytest.mark.parametrize(("algorithm", "env"), [(DQN, Bandit), (PPO, Bandit)], ids=lambda kind: kind.__name__)
def test_a_loaded_model_is_left_alone_until_it_has_half_as_many_transitions_as_it_learned_from(algorithm, env):
    model = build(algorithm, env(), **{} if algorithm is PPO else {"buffer_size": 5000})
    model.learn(700).save(file := io.BytesIO())
    model = algorithm.load(file, env(), device="cpu")
    log, callbacks = Log(model), [AdaptCallback(every=100), RefitCallback(every=100)]
    model.learn(200, callback=callbacks).learn(200, callback=callbacks)
    assert log["refit/samples_lacking"][-1][1] > 0
    assert not log["basis/added"] + log["value/bellman_error"]
    model.learn(300, callback=callbacks)
    assert log["adapt/count"][-1][1] > 0
    assert log["refit/count"][-1][1] > 0


@pytest.mark.parametrize("learning_starts", [0, 400])
def test_the_callbacks_wait_for_learning_to_start_and_for_hindsight_episodes_to_end(learning_starts):
    envs = make_vec_env(lambda: BitFlippingEnv(20, max_steps=70), 4)
    settings = {"buffer_size": 2000, "train_freq": 10, "gradient_steps": 0, "learning_starts": learning_starts}
    model = build(DQN, envs, name="MultiInputPolicy", replay_buffer_class=HerReplayBuffer, **settings)
    log, callbacks = Log(model), [AdaptCallback(every=40), RefitCallback(every=40, sweeps=1)]
    model.learn(learning_starts or 240, callback=callbacks)
    assert log["adapt/count"][-1][1] == log["refit/count"][-1][1] == 0
    model.learn(40, callback=callbacks, reset_num_timesteps=False)
    assert log["adapt/count"][-1][1] == log["refit/count"][-1][1] == 1
    assert log["refit/samples"][-1][1] == 280


@pytest.mark.parametrize("algorithm", [DQN, PPO, A2C, SAC, TD3])
def test_each_recipe_runs_and_draws_its_pictures_once(algorithm, tmp_path):
    env = "CartPole-v1" if algorithm in (DQN, A2C) else "Pendulum-v1"
    arguments, callbacks = recipe(algorithm, steps=1024, n_envs=8)
    model = algorithm("MlpPolicy", make_vec_env(env, 8), tensorboard_log=str(tmp_path), device="cpu", **arguments)
    model.learn(520 if algorithm in (DQN, SAC, TD3) else 1024, callback=callbacks)
    events = EventAccumulator(model.logger.dir, {"images": 0}).Reload()
    for key in "value/function", "policy/greedy_action", "basis/units":
        tag = next(tag for tag in events.Tags()["images"] if tag.startswith(key))
        assert [event.step for event in events.Images(tag)].count(model.num_timesteps) == 1


def test_a_recipe_without_the_layer_refits_an_mlp_to_the_true_values():
    arguments, callbacks = recipe(PPO, n_envs=8, layer=False)
    model = PPO("MlpPolicy", make_vec_env(Decay, 8), seed=0, device="cpu", **arguments | {"learning_rate": 0})
    model.learn(768, callback=callbacks)
    assert not layers(model)
    assert_close(model.policy.predict_values(X), X / (1 - 0.8 * model.gamma), rtol=0, atol=0.2)
    with pytest.raises(ValueError, match="needs layer=True"):
        recipe(PPO, encoder=nn.Linear(1, 1), layer=False)


def test_pictures_are_in_the_units_of_the_task_and_not_of_vec_normalize():
    env = VecNormalize(make_vec_env(lambda: Bandit(30, 5, np.inf)), norm_reward=False)
    model = build(DQN, env, {"net_arch": []}, {"units": 16}, exploration_final_eps=1)
    model.learn(300, callback=RefitCallback(every=300, prior=1e-6))
    subject = subject_of(model, model.replay_buffer.sample(200, env).observations)
    assert 25 <= subject.states.min() < subject.states.max() <= 35
    assert (subject.values(30 + 5 * X.double())[:, :1] - (6 * X).sin()).abs().mean() < 0.1
    centers, widths = subject.units
    assert_close(
        (-0.5 * ((31 - centers) / widths) ** 2).exp()[:, 0].float(),
        model.q_net.features_extractor(torch.tensor(env.normalize_obs(np.float32([[31]]))))[0],
        rtol=0,
        atol=1e-4,
    )


def test_a_callback_on_the_wrong_model_says_so():
    with pytest.raises(ValueError, match="features_extractor_class"):
        DQN("MlpPolicy", Bandit(), buffer_size=10).learn(1, callback=AdaptCallback())
    with pytest.warns(UserWarning, match="will never act, as it needs 256 transitions"):
        build(DQN, Bandit(), buffer_size=100).learn(1, callback=RefitCallback())
    with pytest.raises(ValueError, match="algorithm must be one of"):
        recipe("QRDQN")


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "stable_baselines3", None)
    monkeypatch.delitem(sys.modules, "torchvfa.sb3")
    with pytest.raises(ImportError, match=r'pip install "torchvfa\[sb3\]"'):
        importlib.import_module("torchvfa.sb3")
