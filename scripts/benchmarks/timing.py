"""Timing rivals side by side, and printing the result as a Markdown table."""

import math
import time
from collections.abc import Callable, Iterable, Sequence


def race(rivals: dict[str, Callable[[], object]], *, rounds: int = 5, budget: float = 10.0) -> dict[str, float]:
    """Each rival's best wall-clock seconds. They take turns, so that noise hits all alike.

    A rival stops early once it has used ``budget`` seconds.
    """
    best, used = dict.fromkeys(rivals, math.inf), dict.fromkeys(rivals, 0.0)
    for _ in range(rounds):
        for name, rival in rivals.items():
            if used[name] < budget:
                start = time.perf_counter()
                rival()
                seconds = time.perf_counter() - start
                best[name], used[name] = min(best[name], seconds), used[name] + seconds
    return best


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print each row as soon as it is ready. Floats get three significant digits."""
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(map(_cell, row)) + " |", flush=True)


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
