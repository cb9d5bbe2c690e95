import functools
import json

import numpy as np
import onnxruntime
import pytest
import torch
from torch.testing import assert_close

from scripts.examples import logs
from tests.methods.contract import swing_up
from tests.methods.masked import LEGAL, STATES, exact_data, optimal_q
from torchvfa import export, methods
from torchvfa.nn import TileCoding

LINEAR = {"gamma": 0.9, "n_actions": 3}
MAKERS = {
    "a function of the user's": lambda: methods.FittedQ(lambda state: torch.cat([state**0, state.cos()], 1), **LINEAR),
    "tiles": lambda: methods.SARSA(TileCoding.from_data(swing_up()), **LINEAR),
    **{name: functools.partial(getattr(methods, name), gamma=0.9) for name in ("KLSPI", "GPTD")},
    **{name: functools.partial(getattr(methods, name), **LINEAR) for name in ("KLSTD", "KernelModel")},
}


def run_onnx(path, **inputs):
    outputs = onnxruntime.InferenceSession(path).run(None, {name: part.numpy() for name, part in inputs.items()})
    return [torch.from_numpy(output) for output in outputs]


@pytest.mark.parametrize("name", MAKERS)
def test_a_program_gives_the_actions_and_values_at_any_batch_size(name, tmp_path):
    method = MAKERS[name]()
    method.fit(swing_up()[:100])
    export(method, tmp_path / "policy.pt2")
    program = torch.export.load(tmp_path / "policy.pt2").module()
    for state in swing_up().state.float().split([1, 239]):
        *action, value = program(state)
        assert_close(value, (method(state).amax(1) if method.can_act else method(state)).float())
        assert not method.can_act or torch.equal(action[0], method.policy(state))


def test_the_example_goes_from_a_table_to_a_small_file_without_the_logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agent, verdict, label = logs.main(steps=6000, gamma=0.95, capacity=30)
    assert verdict.estimate.gain_low > 0
    assert label == agent.act({"level": 1.0, "flow": 0.0})
    assert label.startswith("drain")
    state = torch.cat([agent.replay_buffer.state, 20 * torch.randn(100, 2)]).float()
    action, value = run_onnx("tank.onnx", state=state)
    assert torch.equal(action, agent.policy(state))
    assert_close(value, agent(state)[range(len(state)), action].float())
    contents = (tmp_path / "tank.onnx").read_bytes()
    assert len(contents) < 40_000  # the logged states alone take 96,000
    assert not any(reward.tobytes() in contents for reward in agent.replay_buffer.reward.numpy()[:50])


def test_a_table_that_learned_with_masks_takes_them(tmp_path):
    method = methods.TabularQ(gamma=0.9)
    method.fit(exact_data())
    export(method, path := tmp_path / "policy.onnx")
    action, value = run_onnx(path, state=STATES.float(), action_mask=LEGAL)
    assert_close((value.double(), action), tuple(optimal_q(0.9).max(1)), rtol=1e-6, atol=0)
    assert run_onnx(path, state=torch.tensor([[99.0]] * 3), action_mask=torch.eye(3).bool())[0].tolist() == [0, 1, 2]
    metadata = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["torchvfa"])["actions"] == [0, 1, 2]


def test_what_cannot_be_exported_is_refused_and_leaves_no_file(tmp_path):
    method = methods.LSTD(lambda state: np.cos(state.numpy()), gamma=0.9)
    with pytest.raises(RuntimeError, match="no data yet"):
        export(method, tmp_path / "policy.pt2")
    method.fit(swing_up())
    with pytest.raises(ValueError, match=r"\.onnx or \.pt2"):
        export(method, tmp_path / "policy.pkl")
    with pytest.raises(ValueError, match="LSTD cannot be exported"):
        export(method, tmp_path / "policy.pt2")
    assert not list(tmp_path.iterdir())
