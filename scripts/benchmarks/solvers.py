"""Time the solvers beside their peers: ``python -m scripts.benchmarks.solvers [ROW ...] [--threads 1 2]``.

The rows are encode, path, point, omp, td, small, methods and huge. Every rival runs in this process, on the same number
of threads. torchvfa gets row-major features and pays for building its `System`; the peers get the column-major copy
that they prefer, and are not timed for making it. `huge` needs 20 GB and is meant for a GPU.
"""

import argparse
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import celer
import numpy as np
import skglm
import spams
import torch
from quantecon.optimize import lcp_lemke
from scipy.sparse import issparse
from sklearn import decomposition, linear_model
from threadpoolctl import threadpool_limits
from torch import Tensor

from scripts.benchmarks.timing import print_table, race
from tests.solvers.large_problems import (
    MountainCar,
    gaussian_dictionary,
    l1_residual,
    rbf_dictionary,
    signals_and_atoms,
)
from torchvfa import collect
from torchvfa.methods import LSTD, OMPBRM, OMPTD, FittedQ, estimate_return
from torchvfa.nn import Concat, Constant, RBFGrid
from torchvfa.solvers import System, complementary, homotopy, omp, sparse_encode

DICTIONARIES = {"Gaussian": gaussian_dictionary, "RBF": rbf_dictionary}
SMALL = [(40, 200), (100, 400), (300, 900)]
# The dictionary, the numbers of signals, of their entries, of atoms and of atoms in a signal, and the LASSO's alpha.
BATCHES = [
    ("Gaussian", 5000, 64, 256, 10, 0.3),
    ("Gaussian", 2000, 256, 1024, 30, 0.3),
    ("cosine", 2000, 64, 256, 10, 0.3),
]
SAMPLE = 20  # scikit-learn solves one signal at a time, so it is timed on one in so many
ACCURATE = 1e-6  # a peer with a larger relative residual has it shown beside its time
OURS = "torchvfa"
Rivals = dict[str, Callable[[], Any]]


@dataclass
class Contest:
    """One row of the table. Each rival returns its weights, and ``residual`` measures how far from optimal they are.

    A rival in ``shares`` does only that share of the work, and its time is scaled up.
    """

    name: str
    rivals: Rivals
    residual: Callable[[Tensor], float]
    shares: dict[str, float] = field(default_factory=dict)

    def run(self) -> list[object]:
        answers: dict[str, Any] = {}
        seconds = dict.fromkeys(self.rivals, math.inf)
        # An idle BLAS thread spins for a while and slows the next library, so each rival takes its turns in a row.
        for name, rival in [*self.rivals.items()] * 2:
            if seconds[name] == math.inf or seconds[name] < 1:
                rounds = 3 if seconds[name] > 0.02 else 25
                turn = {name: lambda name=name, rival=rival: answers.update({name: rival()})}
                seconds[name] = min(seconds[name], race(turn, rounds=rounds, budget=0.7)[name])
        seconds = {name: time / self.shares.get(name, 1) for name, time in seconds.items()}
        residuals = {
            name: self.residual(torch.as_tensor(x.T.toarray() if issparse(x) else x)) for name, x in answers.items()
        }
        ours, error = seconds.pop(OURS), residuals.pop(OURS)
        peers = [
            f"{name} {1e3 * time:,.3g}" if time < 1 else f"{name} {1e3 * time:,.0f}" for name, time in seconds.items()
        ]
        peers = [
            f"{text} ({r:.0e})" if r > ACCURATE else text for text, r in zip(peers, residuals.values(), strict=True)
        ]
        speedups = ", ".join(f"{time / ours:.2g}× {name}" for name, time in seconds.items())
        return [self.name, 1e3 * ours, f"{error:.0e}", ", ".join(peers), speedups]


def threads() -> dict[str, int]:
    return {"numThreads": torch.get_num_threads()}


class Regression:
    """A dictionary, and the penalty at which it has ``active`` features."""

    def __init__(self, kind: str, n: int, k: int, active: int, options: argparse.Namespace) -> None:
        self.name, self.n, self.active = f"{kind} {n:,} × {k:,}", n, active
        self.features, self.target = DICTIONARIES[kind](n, k, options.seed)
        self.target *= 1000 * n  # scikit-learn's absolute tolerances would end its path early
        self.X, self.y = np.asfortranarray(self.features.numpy()), self.target.numpy()
        self._on_device = self.features.to(options.device), self.target.to(options.device)
        self.alpha = 1.001 * homotopy(self.system(), 0, max_features=active).penalty

    def system(self) -> System:
        return System.regression(*self._on_device)

    def correlation(self, x: Tensor) -> Tensor:
        return (self.target - self.features @ x) @ self.features / self.n

    def residual(self, x: Tensor) -> float:
        return l1_residual(self.correlation(x), x, self.alpha) / float(self.correlation(0 * x).abs().max())

    def lars(self, **options: Any) -> np.ndarray:
        return linear_model.lars_path(self.X, self.y, method="lasso", alpha_min=self.alpha, max_iter=5000, **options)[2]

    def spams(self, **options: Any) -> Any:
        return spams.lasso(self.y[:, None], D=self.X, lambda1=self.alpha * self.n, mode=2, **threads(), **options)

    def descent(self, library: Any) -> np.ndarray:
        return library.Lasso(alpha=self.alpha, fit_intercept=False, tol=1e-10).fit(self.X, self.y).coef_

    def path(self) -> Contest:
        rivals = {
            OURS: lambda: homotopy(self.system(), self.alpha).x.cpu(),
            "scikit-learn": lambda: self.lars()[:, -1],
            "SPAMS": lambda: self.spams(return_reg_path=True, max_length_path=5 * self.active)[0].toarray()[:, 0],
        }
        return Contest(f"path, {self.name}", rivals, self.residual)

    def point(self, *, large: bool) -> Contest:
        rivals = {
            OURS: lambda: complementary(self.system(), self.alpha).x.cpu(),
            "scikit-learn": lambda: self.lars(return_path=False),
            "scikit-learn's descent": lambda: self.descent(linear_model),
        }
        others = {
            "SPAMS": lambda: self.spams().toarray()[:, 0],
            "celer": lambda: self.descent(celer),
            "skglm": lambda: self.descent(skglm),
        }
        return Contest(f"one penalty, {self.name}", rivals | others if large else rivals, self.residual)

    def pursuit(self) -> Contest:
        def residual(x: Tensor) -> float:
            return float(self.correlation(x)[x != 0].abs().max() / self.correlation(0 * x).abs().max())

        rivals = {
            OURS: lambda: omp(self.system(), max_features=self.active).x.cpu(),
            "scikit-learn": lambda: linear_model.orthogonal_mp(self.X, self.y, n_nonzero_coefs=self.active),
            "SPAMS": lambda: spams.omp(self.y[:, None], self.X, L=self.active, **threads()).toarray()[:, 0],
        }
        return Contest(f"OMP, {self.name}", rivals, residual)


class Coding:
    """Many signals on one dictionary. SPAMS's answer stays in its sparse form, and ours is dense."""

    def __init__(self, kind: str, count: int, n: int, k: int, size: int, options: argparse.Namespace) -> None:
        self.name, self.size = f"{count:,} signals, {kind} {n} × {k:,}", size
        self.signals, self.atoms = signals_and_atoms(kind, count, n, k, size, options.seed)
        self._on_device = self.signals.to(options.device), self.atoms.to(options.device)
        self._columns = self.signals.numpy().T, self.atoms.numpy().T

    def lasso(self, alpha: float) -> Contest:
        spams_call = partial(spams.lasso, self._columns[0], D=self._columns[1], lambda1=alpha, mode=2, **threads())
        theirs = {"algorithm": "lasso_lars", "alpha": alpha}
        return self._contest("LASSO", {"alpha": alpha}, theirs, spams_call, partial(l1_residual, bounds=alpha))

    def pursuit(self) -> Contest:
        spams_call = partial(spams.omp, *self._columns, L=self.size, **threads())
        theirs = {"algorithm": "omp", "n_nonzero_coefs": self.size}
        return self._contest("OMP", {"max_features": self.size}, theirs, spams_call, lambda c, x: c[x != 0].abs().max())

    def _contest(self, name: str, ours: dict, theirs: dict, spams_call: Callable, violation: Callable) -> Contest:
        def residual(x: Tensor) -> float:
            signals = self.signals[: len(x)]
            return float(violation((signals - x @ self.atoms) @ self.atoms.T, x) / (signals @ self.atoms.T).abs().max())

        sample = self.signals[: len(self.signals) // SAMPLE].numpy()
        rivals = {
            OURS: lambda: sparse_encode(*self._on_device, **ours).cpu(),
            "scikit-learn": partial(decomposition.sparse_encode, sample, self.atoms.numpy(), **theirs),
            "SPAMS": spams_call,
        }
        return Contest(f"{name}, {self.name}", rivals, residual, {"scikit-learn": 1 / SAMPLE})


@dataclass
class Cost:
    """A row that compares the time of one of the library's methods with that of another."""

    name: str
    work: Callable[[], Any]
    baseline: str
    baseline_work: Callable[[], Any]

    def run(self) -> list[object]:
        ours, base = race({OURS: self.work, self.baseline: self.baseline_work}, rounds=2, budget=2).values()
        return [self.name, 1e3 * ours, "", f"{self.baseline} {1e3 * base:,.0f}", f"{base / ours:.2g}× {self.baseline}"]


def encode_rows(options: argparse.Namespace) -> Iterator[Contest]:
    for *shape, alpha in BATCHES:
        coding = Coding(*shape, options)
        yield from (coding.pursuit(), coding.lasso(alpha))


def method_rows(options: argparse.Namespace) -> Iterator[Cost]:
    """On puddle world."""
    data = collect("torchvfa/PuddleWorld-v0", steps=50_000, seed=options.seed)
    features, few = Concat([Constant(2), RBFGrid([0, 0], [1, 1], [2, 4, 8, 16, 32])]), data[:5000]
    for doubled in None, False:
        brm, td = OMPBRM(features, gamma=0.95, doubled=doubled), OMPTD(features, gamma=0.95)
        yield Cost(f"OMPBRM({doubled=}), 5,000 × 1,365", partial(brm.fit, few), "OMPTD", partial(td.fit, few))

    def policy(state: Tensor) -> Tensor:
        return torch.where(state[:, 0] < state[:, 1], 1, 3)

    grid = RBFGrid([0, 0], [1, 1], 14)
    lstd, fitted_q = (kind(grid, gamma=0.95, n_actions=4) for kind in (LSTD, FittedQ))
    works = {"FittedQ": partial(fitted_q.fit, data), "estimate_return": partial(estimate_return, lstd, data, policy)}
    for name, work in works.items():
        yield Cost(f"{name}, 50,000 × 196 × 4", work, "LSTD", partial(lstd.fit, data, policy))


def large(options: argparse.Namespace) -> Iterator[Regression]:
    return (Regression(kind, *options.size, 200, options) for kind in options.dictionaries)


def path_rows(options: argparse.Namespace) -> Iterator[Contest]:
    return (problem.path() for problem in large(options))


def point_rows(options: argparse.Namespace) -> Iterator[Contest]:
    Regression("Gaussian", 40, 200, 10, options).descent(skglm)  # compiles it
    return (problem.point(large=True) for problem in large(options))


def omp_rows(options: argparse.Namespace) -> Iterator[Contest]:
    return (problem.pursuit() for problem in large(options))


def small_rows(options: argparse.Namespace) -> Iterator[Contest]:
    problems = [Regression(kind, n, k, n // 4, options) for n, k in SMALL for kind in options.dictionaries]
    yield from (problem.path() for problem in problems)
    yield from (problem.point(large=False) for problem in problems)
    yield from (problem.pursuit() for problem in problems)


def huge_rows(options: argparse.Namespace) -> Iterator[Contest]:
    for kind in options.dictionaries:
        contest = Regression(kind, 20_000, 40_000, 200, options).path()
        del contest.rivals["SPAMS"]
        yield contest


def td_rows(options: argparse.Namespace) -> Iterator[Contest]:
    """Evaluate a policy on mountain car, then one that acts otherwise at 2% of the successors."""
    task, generator = MountainCar(seed=options.seed), torch.Generator().manual_seed(options.seed)
    n = len(task.reward)
    actions, changed = torch.randint(3, (n,), generator=generator), torch.randperm(n, generator=generator)[: n // 50]
    before = task.system(task.next_features(actions))
    actions[changed] = (actions[changed] + 1) % 3
    parts = task.features, task.next_features(actions), task.reward.double(), task.discount
    on_device = [part.to(options.device) for part in parts]
    phi, next_phi, reward, discount = (part.numpy() for part in parts)
    penalty = 1e-3 * float(before.vector.abs().max())
    start = complementary(before, penalty).x

    def moments() -> tuple[np.ndarray, np.ndarray]:
        return phi.T @ (phi - discount[:, None] * next_phi) / n, phi.T @ reward / n

    def lemke() -> np.ndarray:
        A, b = moments()
        z = lcp_lemke(np.block([[A, -A], [-A, A]]), np.r_[penalty - b, penalty + b]).z
        return z[: len(b)] - z[len(b) :]

    def residual(x: Tensor) -> float:
        A, b = map(torch.from_numpy, moments())
        return l1_residual(b - A @ x, x, penalty) / float(b.abs().max())

    def solve(start: Tensor | None = None) -> Tensor:
        return complementary(System.td(*on_device), penalty, start=start).x.cpu()

    lcp_lemke(np.eye(2), -np.ones(2))  # compiles it
    name = f"L1-TD, {n:,} × {len(start):,}, {start.count_nonzero()} active"
    yield Contest(f"{name}, cold", {OURS: solve, "quantecon": lemke}, residual)
    yield Contest(f"{name}, warm", {OURS: lambda: solve(start), "cold": solve}, residual)


ROWS = {
    "encode": encode_rows,
    "path": path_rows,
    "point": point_rows,
    "omp": omp_rows,
    "td": td_rows,
    "small": small_rows,
    "methods": method_rows,
    "huge": huge_rows,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=list(ROWS)[:-1], metavar="ROW", help="all but huge by default")
    parser.add_argument("--size", nargs=2, type=int, default=[2000, 8000], metavar=("N", "K"), help="of large rows")
    parser.add_argument("--dictionaries", nargs="+", choices=DICTIONARIES, default=list(DICTIONARIES))
    parser.add_argument("--device", type=torch.device, default="cpu", help="where torchvfa runs; the peers use the CPU")
    parser.add_argument("--threads", nargs="+", type=int, default=[2], help="a table for each")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.rows) - ROWS.keys():
        parser.error(f"ROW must be among {', '.join(ROWS)}, got {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")  # the peers' convergence warnings: the table shows their residuals
    header = ["work", "torchvfa, ms", "residual", "peers, ms (residual if above 1e-6)", "speed-up"]
    for count in options.threads:
        print(f"\nThreads: {count}\n")
        with threadpool_limits(count):
            torch.set_num_threads(count)
            print_table(header, (contest.run() for row in options.rows for contest in ROWS[row](options)))


if __name__ == "__main__":
    main()
