import pytest
import torch
from torch import nn

from tests.methods.contract import swing_up, swing_up_features
from torchvfa import load, save, storage
from torchvfa.methods import SARSA, TD


def fitted(features):
    method = SARSA(features, gamma=0.9)
    method.fit(swing_up())
    return method


def test_torch_layers_are_rebuilt_in_their_saved_dtype(tmp_path):
    layers = nn.Sequential(nn.Linear(2, 5, bias=False), nn.LayerNorm(5), nn.LeakyReLU(0.3), nn.Linear(5, 4)).double()
    method = fitted(layers)
    save(method, tmp_path / "new folder" / "method.pt")
    random_state = torch.get_rng_state()
    assert torch.equal(load(tmp_path / "new folder" / "method.pt")(swing_up().state), method(swing_up().state))
    assert torch.equal(torch.get_rng_state(), random_state)


class Squares(nn.Module):
    def forward(self, state):
        return state.square()


def test_a_users_own_part_is_named_and_loads_into_their_method(tmp_path):
    method = fitted(Squares())
    save(method, tmp_path / "method.pt")
    with pytest.raises(ValueError, match="Squares.*into="):
        load(tmp_path / "method.pt")
    loaded = load(tmp_path / "method.pt", into=SARSA(Squares(), gamma=0.9))
    assert torch.equal(loaded.weights, method.weights)
    assert loaded.act([1.0, 2.0]) == method.act([1.0, 2.0])


def test_a_method_that_does_not_match_is_refused_and_unchanged(tmp_path):
    save(fitted(swing_up_features()), tmp_path / "method.pt")
    other = fitted(Squares())
    before = other.weights.clone()
    with pytest.raises(ValueError, match="into must be built like"):
        load(tmp_path / "method.pt", into=other)
    assert torch.equal(other.weights, before)
    with pytest.raises(TypeError, match="must be a SARSA"):
        load(tmp_path / "method.pt", into=TD(swing_up_features(), gamma=0.9))


def test_damaged_foreign_and_future_files_are_refused(tmp_path):
    path, method = tmp_path / "method.pt", fitted(swing_up_features())
    save(method, path)
    good = path.read_bytes()
    place = good.index(method.weights.numpy().tobytes())
    for contents in (good[: len(good) // 2], b"", b"text", good[:place] + b"x" * 8 + good[place + 8 :]):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match="truncated or damaged"):
            load(path)
    for foreign in (nn.Linear(1, 1), nn.Linear(1, 1).state_dict()):
        torch.save(foreign, path)
        with pytest.raises(ValueError, match="not a torchvfa method"):
            load(path)
    torch.save({storage.HEADER: {"format": storage.FORMAT + 1}, "state_dict": {}}, path)
    with pytest.raises(ValueError, match="Upgrade"):
        load(path)


def test_a_file_cannot_name_a_class_outside_the_library(tmp_path):
    tree = {"class": "collections.Counter", "arguments": {}}
    torch.save({storage.HEADER: {"format": storage.FORMAT, "method": tree}, "state_dict": {}}, tmp_path / "method.pt")
    with pytest.raises(ValueError, match="collections.Counter, which is not part of torchvfa"):
        load(tmp_path / "method.pt")


def test_a_failed_save_keeps_the_earlier_file(tmp_path, monkeypatch):
    method = fitted(swing_up_features())
    save(method, tmp_path / "method.pt")

    def run_out_of_space(contents, file):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", run_out_of_space)
    with pytest.raises(OSError, match="No space"):
        save(method, tmp_path / "method.pt")
    assert [path.name for path in tmp_path.iterdir()] == ["method.pt"]
    assert torch.equal(load(tmp_path / "method.pt").weights, method.weights)
