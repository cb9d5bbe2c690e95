import torch

from scripts.examples import lightning_dqn, sb3_dqn, torchrl_dqn


def test_the_lightning_dqn_grows_its_layer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = lightning_dqn.main(rounds=1)
    assert module.q[0].n_active > 0
    assert torch.equal(module.q_target[0].active, module.q[0].active)


def test_the_stable_baselines_dqn_carries_values_far_back():
    model = sb3_dqn.main("MountainCar-v0", steps=1000, seed=0)
    assert model.q_net(model.replay_buffer.sample(100).observations).mean() < -5


def test_the_torchrl_dqn_keeps_its_target_in_step():
    network, loss = torchrl_dqn.main(rounds=2)
    assert network[0].n_active > 32
    target = loss.target_value_network_params["module", "0", "module", "0"]
    assert torch.equal(target["active"], network[0].active)
    torch.testing.assert_close(target["centers"], network[0].centers)
