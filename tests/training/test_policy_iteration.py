import pytest
import torch
from lightning.pytorch import Trainer
from torch.testing import assert_close

from tests.methods.contract import swing_up, swing_up_features
from tests.methods.tabular import Chain, one_hot
from torchvfa import Transitions
from torchvfa.methods import LSTD, SARSA, TD, policy_iteration
from torchvfa.training import PolicyIteration

ENV = "torchvfa/SwingUp-v0"


def train(loop, rounds=20, resume=None):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(max_steps=rounds, logger=False, accelerator="cpu", **quiet)
    trainer.fit(loop, ckpt_path=resume, weights_only=True)
    return trainer


def lspi():
    return LSTD(swing_up_features(), gamma=0.9, n_actions=3)


@pytest.mark.parametrize("form", ["transitions", "list", "path"])
def test_fixed_data_give_what_the_plain_function_gives(form, tmp_path):
    chain = Chain()
    chain.data.save(tmp_path / "chain.npz")
    data = {"transitions": chain.data, "list": [chain.data[:99], chain.data[99:]], "path": tmp_path / "chain.npz"}[form]
    looped, plain = (LSTD(one_hot(20), gamma=0.9, n_actions=2) for _ in range(2))
    trainer = train(PolicyIteration(looped, data=data))
    assert trainer.global_step == len(policy_iteration(plain, chain.data)) < 20
    assert trainer.callback_metrics["policy/converged"] == 1
    assert_close(looped.weights, plain.weights)


@pytest.mark.parametrize("kind", [SARSA, LSTD])
def test_a_control_method_or_a_v_method_takes_one_round_on_fixed_data(kind):
    looped, plain = (kind(swing_up_features(), gamma=0.9) for _ in range(2))
    assert train(PolicyIteration(looped, data=swing_up())).global_step == 1
    plain.fit(swing_up())
    assert_close(looped.weights, plain.weights)


@pytest.mark.parametrize("kind", [TD, LSTD])
def test_a_growing_batch_is_refitted_whole(kind):
    looped, plain = (kind(swing_up_features(), gamma=0.9, lam=0.7) for _ in range(2))
    loop = PolicyIteration(looped, ENV, round_steps=70, steps=250)
    train(loop)
    assert [len(batch) for batch in loop.gathered] == [70, 70, 70, 40]
    plain.fit(Transitions.cat(loop.gathered, renumber=False))
    assert_close(looped.weights, plain.weights)


@pytest.mark.parametrize("options", [{"env": ENV}, {"env": ENV, "grow": False}, {"data": swing_up()}])
def test_a_resumed_run_ends_with_the_same_weights(options, tmp_path):
    unbroken, first, second = (PolicyIteration(lspi(), round_steps=130, seed=seed, **options) for seed in (1, 1, None))
    rounds = train(unbroken, 6).global_step
    train(first, 2).save_checkpoint(tmp_path / "last.ckpt")
    assert train(second, 6, tmp_path / "last.ckpt").global_step == rounds > 2
    assert torch.equal(second.method.weights, unbroken.method.weights)


def test_a_loop_needs_something_to_learn_from():
    with pytest.raises(ValueError, match="env, or data"):
        PolicyIteration(lspi())
