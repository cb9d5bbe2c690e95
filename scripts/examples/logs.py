"""From a CSV file of logs to a policy, its report, and an ONNX file that runs without torchvfa.

python -m scripts.examples.logs
"""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd

import torchvfa
from tests.methods.offline.tasks import tank
from torchvfa.methods import AdaptiveQ
from torchvfa.methods.offline import Report, report

SETTINGS = np.array(["drain fast", "drain", "hold", "fill", "fill fast"])


def write_logs(path: Path, steps: int) -> None:
    """What a plant would have: a tank under a sluggish controller, whose operators at times overrule it."""
    logs = tank.logs(tank.noisy(tank.controller(0.5), moved=0.2), seed=0, steps=steps)
    table = pd.DataFrame(logs.state.numpy(), columns=["level", "flow"])
    table["valve"] = SETTINGS[logs.action.numpy()]
    table["margin"] = logs.reward.numpy()
    table["run"] = logs.episode.numpy()
    table["stamp"] = pd.date_range("2024-01-01", periods=steps, freq="min")
    table.sample(frac=1, random_state=0).to_csv(path, index=False)


def main(steps: int = 10_000, **options: float) -> tuple[AdaptiveQ, Report, str]:
    write_logs(Path("tank.csv"), steps)
    columns = {"state": ["level", "flow"], "action": "valve", "reward": "margin", "episode": "run", "time": "stamp"}
    data = torchvfa.Transitions.load("tank.csv", **columns)
    agent = AdaptiveQ(**options)
    agent.fit(data)
    verdict = report(agent, data)
    print(data.origin, verdict, sep="\n")
    torchvfa.export(agent, "tank.onnx")

    session = onnxruntime.InferenceSession("tank.onnx")  # all that the plant's computer needs
    labels = json.loads(session.get_modelmeta().custom_metadata_map["torchvfa"])["actions"]
    action, value = session.run(["action", "value"], {"state": np.array([[1.0, 0.0]], np.float32)})
    print(f"At level 1 with no flow: {labels[action[0]]}, worth {value[0]:.2f}")
    return agent, verdict, labels[action[0]]


if __name__ == "__main__":
    main()
