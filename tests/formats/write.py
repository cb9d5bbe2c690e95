"""Write the present format's fixture: ``python -m tests.formats.write``. Run it once, when the version changes."""

import shutil
import tempfile
from pathlib import Path

import torch

from torchvfa import collect, load, save, storage
from torchvfa.__main__ import main
from torchvfa.catalog import shipped_configs

FOLDER = Path(__file__).parent
SMALLER = {"noisy": "--model.round_steps=4", "brm": "--model.method.features.points=3"}


def probe(method):
    return method(torch.linspace(0, 1, 5)[:, None].expand(-1, method.spaces.state_size))


def write(folder, runs):
    """A checkpoint of each config, one saved method and one file of transitions, beside what they hold."""
    values = {}
    for config in shipped_configs():
        smaller = [option for word, option in SMALLER.items() if word in config]
        brief = ["--model.round_steps=40", "--trainer.max_steps=1", "--trainer.logger=false", *smaller]
        main(["fit", f"--config={config}", *brief, f"--logdir={runs / config}"])
        shutil.copy(storage.find(runs / config), folder / f"{config}.ckpt")
        values[f"{config}.ckpt"] = probe(load(runs / config))
    save(load(runs / "eg_td_swing_up"), folder / "saved.pt")
    values["saved.pt"] = values["eg_td_swing_up.ckpt"]
    data = collect("Pendulum-v1", steps=20, seed=0)
    data.save(folder / "transitions.npz")
    torch.save({"values": values, "columns": data.columns()}, folder / "expected.pt")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as files, tempfile.TemporaryDirectory() as scratch:
        write(Path(files), Path(scratch))
        shutil.make_archive(FOLDER / f"format_{storage.FORMAT}", "xztar", files)
