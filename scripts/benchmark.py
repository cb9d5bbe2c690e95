"""Time every public feature, a section at a time in its own process. All of it takes about half an hour."""

import argparse
import subprocess
import sys
from pathlib import Path

SECTIONS = {
    "interfaces": ["start", "steps", "agent", "methods"],
    "solvers": ["path", "point", "omp", "td", "small"],
    "layers": [""],
    "linear": ["lspi", "lstd", "bases", "dense", "sparse"],
    "online": [""],
    "kernels": ["exact", "tuned", "sparse"],
    "kernel_scale": ["million-gptd", "million-model", "tenfold", "ranks"],
    "generated": ["scale", "baseline", "update", "rivals", "tenfold"],
    "scale": ["stream", "growth", "ranks"],
}


def run(family: str, section: str) -> int:
    script = Path(__file__).with_name(f"benchmark_{family}.py")
    print(f"\n## {script.name} {section}\n", flush=True)
    return subprocess.run([sys.executable, script, *section.split()]).returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    statuses = [run(family, section) for family in parser.parse_args().only for section in SECTIONS[family]]
    sys.exit(any(statuses))
