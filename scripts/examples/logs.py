"""From a CSV file of logs to a policy, its report, and an ONNX file that runs without torchvfa.

python scripts/examples/logs.py

It needs `pip install 'torchvfa[tables,onnx]' onnxruntime pandas`, and writes tank.csv and tank.onnx in this folder.
"""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd

import torchvfa
from torchvfa.methods import AdaptiveQ
from torchvfa.methods.offline import Report, report

SETTINGS = np.array(["drain fast", "drain", "hold", "fill", "fill fast"])


def write_logs(path: Path, steps: int) -> None:
    """Logs of a tank whose level should stay at zero, under a sluggish controller that operators at times overrule."""
    rng, runs, parts = np.random.default_rng(1), steps // 100, []
    level, flow = rng.uniform(-2, 2, runs), np.zeros(runs)
    for stamp in pd.date_range("2024-01-01", periods=100, freq="min"):
        overruled = rng.choice([-1, 0, 1], runs, p=[0.1, 0.8, 0.1])
        setting = (np.round(2 - level) + overruled).clip(0, 4).astype(int)
        opening = setting / 2 - 1
        row = {"run": range(runs), "stamp": stamp, "level": level, "flow": flow, "valve": SETTINGS[setting]}
        parts.append(pd.DataFrame(row | {"margin": -(level**2 + 0.05 * opening**2)}))
        level, flow = level + 0.3 * flow + rng.normal(0, 0.05, runs), 0.7 * flow + 0.3 * opening
    pd.concat(parts).to_csv(path, index=False)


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
