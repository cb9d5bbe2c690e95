"""What each released format stored must still open."""

import tarfile

import pytest
import torch
from torch.testing import assert_close

from tests.formats.write import FOLDER, probe
from torchvfa import Transitions, load, storage
from torchvfa.__main__ import main


@pytest.fixture(scope="module", params=sorted(FOLDER.glob("format_*.tar.xz")), ids=lambda path: path.name)
def files(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("format")
    with tarfile.open(request.param) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


def test_methods_give_the_values_that_they_were_stored_with(files):
    expected = torch.load(files / "expected.pt")
    methods = {name: load(files / name) for name in expected["values"]}
    assert_close({name: probe(method) for name, method in methods.items()}, expected["values"], rtol=1e-5, atol=1e-6)
    for name, actions in expected.get("actions", {}).items():
        assert_close(probe(methods[name], methods[name].policy), actions, rtol=1e-5, atol=1e-6)


def test_transitions_come_back_whole(files):
    data = Transitions.load(files / "transitions.npz")
    assert_close(data.columns(), torch.load(files / "expected.pt")["columns"], rtol=0, atol=0)
    assert data.spaces.decode(0) == [-2]


@pytest.mark.parametrize(
    "config",
    [
        "adaptive_q_mountain_car",
        "adaptive_q_frozen_lake",
        "eg_td_mountain_car",
        "eg_td_swing_up",
        "lspi_balance",
        "sarsa_mountain_car",
        "gpsarsa_swing_up",
    ],
)
def test_a_run_goes_on_from_its_checkpoint(config, files, tmp_path):
    main(["fit", f"--ckpt_path={files / config}.ckpt", "--trainer.max_steps=2", f"--logdir={tmp_path}"])
    assert storage.read(storage.find(tmp_path))["global_step"] == 2
