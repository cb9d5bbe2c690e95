"""Equi-gradient TD(λ) on the swing-up task and on mountain car, over five seeds."""

import argparse
import math
from collections.abc import Iterator
from statistics import median

import torch
from matplotlib.figure import Figure

from scripts.benchmarks.timing import print_table
from scripts.experiments.runs import Point, plot_median, train
from torchvfa import evaluate
from torchvfa.envs import swing_up_score
from torchvfa.methods import Method

SEEDS = range(5)
GOOD_SCORE = 23
QUIET = ("--trainer.logger=false", "--trainer.enable_checkpointing=false")
PLAIN = ("--model.method.symmetry=null", "--model.method.widths=[0.08]")
COMPARISONS = {
    "Preference for present units": {
        f"preference {value}": ("eg_td_swing_up", *PLAIN, f"--model.method.preference={value}")
        for value in (1, 1.3, 1.7)
    },
    "Several widths": {"one width": ("eg_td_swing_up", *PLAIN), "three widths": ("eg_td_swing_up", PLAIN[0])},
    "Symmetry": {"without": ("eg_td_swing_up", PLAIN[0]), "with": ("eg_td_swing_up",)},
    "Against other methods": {
        "equi-gradient TD(λ)": ("eg_td_swing_up",),
        "TD(λ), 15 × 15 grid": ("td_grid_swing_up",),
        "GPTD": ("gptd_swing_up",),
    },
}


def swing_up(arguments: tuple[str, ...], episodes: int, every: int) -> list[list[Point]]:
    """A learning curve for each seed, from a config's name and overrides."""
    common = ["--config", *arguments, *QUIET, "--trainer.max_steps", episodes]
    return [train([*common, "--seed", seed], lambda m: swing_up_score(m.policy), every=every) for seed in SEEDS]


def episodes_needed(runs: list[list[Point]]) -> float:
    return median(next((point.rounds for point in run if point.score >= GOOD_SCORE), math.inf) for run in runs)


def summary(points: list[Point]) -> list[object]:
    scores, units = [point.score for point in points], [round(point.units) for point in points]
    return [f"{median(scores):.2f}", f"{min(scores):.2f}", median(units), max(units)]


def main_rows() -> Iterator[list[object]]:
    for config in ("eg_td_swing_up", "gptd_swing_up", "td_grid_swing_up"):
        runs = swing_up((config,), 100, 1)
        yield [config, *summary([run[-1] for run in runs]), episodes_needed(runs)]


def step_size_rows() -> Iterator[list[object]]:
    for step_size in (0.1, 0.2, 0.3, 0.5):
        runs = swing_up(("td_grid_swing_up", f"--model.method.step_size={step_size}"), 60, 1)
        yield [step_size, *summary([run[-1] for run in runs])[:2], episodes_needed(runs)]


def long_rows() -> Iterator[list[object]]:
    for points in zip(*swing_up(("eg_td_swing_up",), 2000, 250), strict=True):
        yield [points[0].rounds, *summary(list(points))]


def comparison_rows() -> Iterator[list[object]]:
    figure, curves = Figure(figsize=(13, 5.4), dpi=80, layout="constrained"), {}
    for (title, variants), (top, bottom) in zip(COMPARISONS.items(), figure.subplots(2, 4, sharex=True).T, strict=True):
        for label, arguments in variants.items():
            runs = curves[arguments] = curves.get(arguments) or swing_up(arguments, 100, 5)
            plot_median(top, runs, "rounds", "score", label)
            plot_median(bottom, runs, "rounds", "units", label)
            yield [title, label, *summary([run[-1] for run in runs])]
        top.set(title=title, ylabel="score", ylim=(5, 27))
        top.legend(loc="lower right")
        bottom.set(xlabel="episodes", ylabel="units", ylim=(0, None))
    figure.savefig("docs/images/equi_gradient.png")


def mountain_car_rows() -> Iterator[list[object]]:
    def score(method: Method) -> float:
        return float(evaluate(method, "MountainCar-v0", episodes=100).mean())

    yield summary([train(["--config", "eg_td_mountain_car", *QUIET, "--seed", seed], score)[-1] for seed in SEEDS])


SUMMARY = ["median score", "worst", "median units", "most"]
SECTIONS = {
    "swing_up": (["config, at 100 episodes", *SUMMARY, f"episodes to {GOOD_SCORE}"], main_rows),
    "step_sizes": (["grid's step size, at 60 episodes", *SUMMARY[:2], f"episodes to {GOOD_SCORE}"], step_size_rows),
    "long": (["episodes", *SUMMARY], long_rows),
    "comparisons": (["comparison", "variant", *SUMMARY], comparison_rows),
    "mountain_car": (SUMMARY, mountain_car_rows),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="+", choices=SECTIONS)
    torch.set_num_threads(1)
    for section in parser.parse_args().sections:
        print_table(SECTIONS[section][0], SECTIONS[section][1]())
