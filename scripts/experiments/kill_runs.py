"""Kills a run at random moments, resumes it each time, and compares the end with that of an unbroken run."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from scripts.benchmarks.timing import print_table
from torchvfa import load, storage


def fit(folder: Path, *arguments: object) -> subprocess.Popen:
    command = [sys.executable, "-m", "torchvfa", "fit", *map(str, arguments), "--logdir", str(folder)]
    return subprocess.Popen([*command, "--trainer.enable_progress_bar=false"], stdout=subprocess.DEVNULL)


def saved_steps(folder: Path) -> int:
    """The steps in the newest checkpoint, which must be readable whenever there is one."""
    return storage.read(storage.find(folder))[storage.HEADER]["env_steps"] if any(folder.rglob("*.ckpt")) else 0


def kill_and_resume(folder: Path, config: str, kills: int) -> list[object]:
    moments, killed, losses = random.Random(0), folder / "killed", 0
    for _ in range(kills):
        before = seen = saved_steps(killed)
        process = fit(killed, *(["--ckpt_path", killed] if before else ["--config", config]), "--steps", 10**9)
        while seen == before and process.poll() is None:
            time.sleep(0.02)
            seen = saved_steps(killed)
        time.sleep(moments.uniform(0, 1.1))  # a checkpoint is written about once a second
        process.kill()
        if process.wait() > 0:
            sys.exit("The run failed by itself.")
        losses += saved_steps(killed) < seen
    steps = saved_steps(killed) + 400
    fit(killed, "--ckpt_path", killed, "--steps", steps).wait()
    fit(folder / "whole", "--config", config, "--steps", steps).wait()
    return [config, kills, losses, f"{steps:,}", torch.equal(load(killed).weights, load(folder / "whole").weights)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="eg_td_swing_up")
    parser.add_argument("--kills", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        row = kill_and_resume(Path(scratch), options.config, options.kills)
    print_table(["config", "kills", "checkpoints lost", "steps", "same weights as unbroken"], [row])
