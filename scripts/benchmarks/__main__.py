"""Time every public feature, a section at a time in its own process. All of it takes about half an hour."""

import argparse
import subprocess
import sys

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
    script = f"{__package__}.{family}"
    print(f"\n## {script} {section}\n", flush=True)
    return subprocess.run([sys.executable, "-m", script, *section.split()]).returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    statuses = [run(family, section) for family in parser.parse_args().only for section in SECTIONS[family]]
    sys.exit(any(statuses))
