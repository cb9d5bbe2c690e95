"""Write the present format's fixture: ``python -m tests.formats.write``. Run it once, when the version changes."""

import shutil
import tempfile
from pathlib import Path

import torch

from torchvfa import Transitions, collect, load, save, storage
from torchvfa.__main__ import main
from torchvfa.catalog import shipped_configs
from torchvfa.methods import AdaptiveActorCritic, AdaptiveQ, TabularQ

FOLDER = Path(__file__).parent
SMALLER = {"noisy": "--model.round_steps=4", "brm": "--model.method.features.points=3"}


def probe(method, function=None):
    return (function or method)(torch.linspace(0, 1, 5)[:, None].expand(-1, method.spaces.state_size))


def agents():
    """What no config's first round stores: cautious fits with names, labels and masks, and a trained actor."""
    load, fan = torch.linspace(0, 1, 300).numpy(), ["off", "on", "off"] * 100
    table = {"load": load, "fan": fan, "saving": load * [len(word) - 2.5 for word in fan]}
    logs = Transitions.from_frame(table, state=["load"], action="fan", reward="saving")
    for name, agent, data in [
        ("logs.pt", AdaptiveQ(gamma=0.5, capacity=20), logs),
        ("masked.pt", TabularQ(), collect("torchvfa/Battery-v0", steps=300, seed=0)),
        ("actor.pt", AdaptiveActorCritic(), collect("Pendulum-v1", steps=600, seed=0, grid_points=0)),
    ]:
        (agent.update if name == "actor.pt" else agent.fit)(data)
        yield name, agent


def write(folder, runs):
    """A checkpoint of each config, some saved methods and one file of transitions, beside what they hold."""
    values, actions = {}, {}
    for config in shipped_configs():
        smaller = [option for word, option in SMALLER.items() if word in config]
        brief = ["--model.round_steps=40", "--trainer.max_steps=1", "--trainer.logger=false", *smaller]
        main(["fit", f"--config={config}", *brief, f"--logdir={runs / config}"])
        shutil.copy(storage.find(runs / config), folder / f"{config}.ckpt")
        values[f"{config}.ckpt"] = probe(load(runs / config))
    save(load(runs / "eg_td_swing_up"), folder / "saved.pt")
    values["saved.pt"] = values["eg_td_swing_up.ckpt"]
    for name, agent in agents():
        save(agent, folder / name)
        values[name], actions[name] = probe(agent), probe(agent, agent.policy)
    data = collect("Pendulum-v1", steps=20, seed=0)
    data.save(folder / "transitions.npz")
    torch.save({"values": values, "actions": actions, "columns": data.columns()}, folder / "expected.pt")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as files, tempfile.TemporaryDirectory() as scratch:
        write(Path(files), Path(scratch))
        shutil.make_archive(FOLDER / f"format_{storage.FORMAT}", "xztar", files)
