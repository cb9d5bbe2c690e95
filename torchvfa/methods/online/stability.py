"""Predicting from linear TD's expected update whether it converges, and to what."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchvfa.data import Batches, Data, FiniteModel, Transitions
from torchvfa.functional import taken
from torchvfa.inputs import as_matrix, check_callable, check_count, check_number
from torchvfa.methods.core import Backup
from torchvfa.methods.core.feature_table import Chunk, FeatureTable
from torchvfa.methods.core.moments import Moments
from torchvfa.nn.features import Features, evaluate_features


@dataclass(frozen=True)
class Stability:
    """Linear TD's expected update, w += α(b − Aw). Errors are root mean squares over the updated states.

    Attributes:
        matrix, vector: A and b. For Q, weight ``a·k + j`` belongs to feature j of action a.
        eigenvalues: Those of A, in order of their real part, without the directions in which w changes no value.
        fixed_point: The w of least norm that solves Aw = b, or None if there is none.
        error: The fixed point's distance from the true values, if those are known.
        best_error: The smallest distance that any weights achieve.
        error_bound: An upper bound on ``error``, which holds on- and off-policy.
    """

    matrix: Tensor
    vector: Tensor
    eigenvalues: Tensor
    fixed_point: Tensor | None
    error: float | None = None
    best_error: float | None = None
    error_bound: float | None = None

    @property
    def stable(self) -> bool:
        """Whether small enough steps converge from any start."""
        return bool((self.eigenvalues.real > 1e-14 * self.matrix.abs().max()).all())

    @property
    def max_step(self) -> float:
        """The step size below which the expected update converges, or 0. Sampled updates need a smaller one."""
        limits = (2 * self.eigenvalues.real / self.eigenvalues.abs().square()).tolist()
        return min(limits, default=math.inf) if self.stable else 0.0

    def __str__(self) -> str:
        least = f"the least real part of A's eigenvalues is {min(self.eigenvalues.real.tolist(), default=0):.3g}"
        if not self.stable:
            return f"TD does not converge at any step size: {least}. Use TDC, GTD2 or LSTD."
        text = f"TD's expected update converges at step sizes below {self.max_step:.3g}: {least}."
        if self.error is not None:
            text += f" Its error is {self.error:.3g} (at best {self.best_error:.3g}, at most {self.error_bound:.3g})."
        return text


@torch.no_grad()
def td_stability(
    features: Features,
    source: Data | FiniteModel,
    policy: Any = None,
    *,
    gamma: float,
    lam: float = 0.0,
    n_actions: int | None = None,
    distribution: Any = None,
    true_values: Any = None,
) -> Stability:
    """Analyse TD(λ) on ``features`` without running it.

    Args:
        features, gamma, lam, n_actions: As for `TD`. Q needs transitions and a policy.
        source: Transitions, a re-iterable of them, or a finite model, which also supplies the true values.
        policy: The policy to evaluate. By default it is the data's own, or uniformly random in a model.
        distribution: For a model, how often each state is updated. By default, as often as ``policy`` visits it.
        true_values: For transitions, a function from ``(n, d)`` states to their true V or Q.
    """
    gamma, lam = check_number("gamma", gamma, 0, 1), check_number("lam", lam, 0, 1)
    check_callable("features", features)
    if isinstance(source, FiniteModel):
        if n_actions is not None or true_values is not None:
            raise ValueError("n_actions and true_values are for transitions. Pass the model's transitions().")
        return _report(*_model_sums(features, source, policy, gamma, lam, distribution))
    if distribution is not None:
        raise ValueError("distribution is for a finite model. Transitions have their own.")
    if n_actions is not None and policy is None:
        raise ValueError("policy must be given with n_actions, since Q bootstraps from it.")
    n_actions = None if n_actions is None else check_count("n_actions", n_actions)
    return _report(*_data_sums(features, Batches(source), policy, gamma, lam, n_actions, true_values))


Sums = tuple[Tensor, Tensor, Tensor, tuple[Tensor, float] | None]  # A, b, E[φφᵀ], and E[φV] with E[V²]


def _model_sums(features: Features, model: FiniteModel, policy: Any, gamma: float, lam: float, shares: Any) -> Sums:
    shares = model.stationary(policy) if shares is None else model.distribution(shares)
    phi, (moves, reward) = evaluate_features(features, model.states).to_dense(), model.chain(policy)
    values, weighted = model.values(policy, gamma=gamma), phi.T * shares
    traces = torch.linalg.solve(torch.ones_like(reward).diag() - gamma * lam * moves, weighted, left=False)
    truth = weighted @ values, float(shares @ values.square())
    return traces @ (phi - gamma * moves @ phi), traces @ reward, weighted @ phi, truth


def _data_sums(
    features: Features, batches: Batches, policy: Any, gamma: float, lam: float, n_actions: int | None, truth: Any
) -> Sums:
    table = FeatureTable(lambda state: evaluate_features(features, state), batches, room=0)
    device, outputs = next(iter(batches)).state.device, n_actions or 1
    td, gram = Moments().to(device), Moments().to(device)
    td.reset(table.k, outputs)
    gram.reset(table.k, outputs)
    squares = 0.0
    for chunk in table:
        data = chunk.data
        if n_actions is not None and (data.action is None or data.action.max() >= n_actions):
            raise ValueError(f"n_actions is {n_actions}, so source must have actions below that.")
        backup = chunk.backup(policy, gamma=gamma, lam=lam, n_actions=n_actions)
        td.add(chunk, backup, lam)
        values, zeros = data.reward, torch.zeros_like(data.reward)
        if truth is not None:
            answer = check_callable("true_values", truth)(data.state)
            answer = as_matrix("true_values' output", answer, rows=len(data), columns=outputs, dtype=torch.float64)
            values = taken(answer.to(device), backup.action)
        # With no discount and the true values for rewards, TD's sums are those of a regression.
        rows = Transitions(state=data.state, next_state=data.state, reward=values, terminated=zeros)
        regression = Chunk(rows, chunk.phi, chunk.next_phi)
        gram.add(regression, Backup(backup.action, backup.next_probs, zeros, zeros + 1, zeros))
        squares += float(values @ values)
    return (
        td.matrix,
        td.vector,
        gram.matrix,
        None if truth is None else (gram.vector, squares / float(gram.scales.count)),
    )


def _report(matrix: Tensor, vector: Tensor, gram: Tensor, truth: tuple[Tensor, float] | None) -> Stability:
    variances, axes = torch.linalg.eigh(gram)
    seen = variances > 1e-12 * variances[-1]
    axes, variances = axes[:, seen], variances[seen]
    eigenvalues = torch.linalg.eigvals(axes.T @ matrix @ axes)
    eigenvalues = eigenvalues[eigenvalues.real.argsort()]
    whiten = axes * variances.rsqrt()  # in these coordinates, distance between weights is distance between values
    white_matrix, white_vector = whiten.T @ matrix @ whiten, whiten.T @ vector
    gain = min(torch.linalg.svdvals(white_matrix).tolist(), default=1.0)
    if gain < 1e-12:
        return Stability(matrix, vector, eigenvalues, None)
    point = torch.linalg.solve(white_matrix, white_vector)
    if truth is None:
        return Stability(matrix, vector, eigenvalues, whiten @ point)
    best = whiten.T @ truth[0]
    least = math.sqrt(max(truth[1] - float(best @ best), 0))
    excess, most = float((point - best).norm()), float((white_vector - white_matrix @ best).norm()) / gain
    return Stability(
        matrix, vector, eigenvalues, whiten @ point, math.hypot(least, excess), least, math.hypot(least, most)
    )
