"""Print each method's errors on the truth suite as a Markdown table. Run it from the repository's root.

python -m scripts.experiments.truth_table [--each] [METHOD ...]
"""

import argparse
import importlib
import statistics
import time
from pathlib import Path

import torch

from tests.methods.truth.contract import ENTRIES
from tests.methods.truth.suite import Truth


def entries() -> list[Truth]:
    """The `Truth` of every method that has a test class."""
    for path in sorted(Path("tests/methods").rglob("test_*.py")):
        importlib.import_module(".".join(path.with_suffix("").parts))
    return list(ENTRIES.values())


def summary(truth: Truth, role: str, *, each: bool) -> str:
    """One line of the table. ``each`` prints every trial as well."""
    found, refused = [], 0
    for trial in (trial for trial in truth.trials(every=True) if trial.startswith(f"{role}/")):
        start = time.process_time()
        try:
            errors = truth.errors(trial)
        except Exception as error:
            if not each:
                raise
            print(f"  {trial:38} FAILS {error!r:.150}")
            continue
        refused += errors is None
        found += [errors] if errors else []
        if each:
            verdict = "refused" if errors is None else " ".join(f"{error:8.3f}" for error in errors)
            failed = " FAILS" * bool(errors and truth.excess(trial, errors))
            print(f"  {trial:38} {verdict} {time.process_time() - start:5.2f} s{failed}")
    cells = [f"{statistics.median(column):.1%} / {max(column):.1%}" for column in zip(*found, strict=True)]
    cells[2:] = cells[2:] if role == "control" else [""]
    return f"| `{truth.method.__name__}` | {role} | {' | '.join(cells)} | {refused or ''} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", help="by default, all")
    parser.add_argument("--each", action="store_true", help="print every trial's errors and CPU time too")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Method | Learns | Value error | Shape error | Regret | Refused |\n|---|---|---|---|---|---|")
    for truth in entries():
        if truth.method.__name__ in (arguments.methods or [truth.method.__name__]):
            for role in truth.all_roles:
                print(summary(truth, role, each=arguments.each), flush=True)


if __name__ == "__main__":
    main()
