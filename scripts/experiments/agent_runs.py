"""What the sections of agent.py share: their seeds, and a file for each run's result."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scripts.experiments.runs import Point

FOLDER = Path("logs/benchmark_agent")
SEEDS = list(range(5))


def remembered(run: Callable[..., list[Point]]) -> Callable[..., list[Point]]:
    @functools.wraps(run)
    def recall(*arguments: Any) -> list[Point]:
        path = FOLDER / ("_".join(map(str, (run.__name__, *arguments))).replace("/", "_") + ".json")
        if not path.exists():
            path.write_text(json.dumps(run(*arguments)))
        return [Point(*point) for point in json.loads(path.read_text())]

    return recall
