"""What the kernel methods share: a value function that is a weighted sum of kernels at centres."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchvfa.data import ActionSpace, Policy, Transitions
from torchvfa.data.sampling import spread_rows
from torchvfa.distributed import Communicator
from torchvfa.inputs import check_count, check_memory, check_number
from torchvfa.linalg import root_mean_square
from torchvfa.methods.base import Method
from torchvfa.methods.core import Backup, Diagnostics
from torchvfa.methods.core.lookahead import Model
from torchvfa.methods.core.support import Support
from torchvfa.methods.kernel.dictionary import FINEST, Dictionary
from torchvfa.methods.kernel.steps import Steps, survey
from torchvfa.nn.kernels import GaussianKernel, Kernel, StateActionKernel
from torchvfa.nn.kernels.base import KernelLike, as_kernel

Kernels = KernelLike | Sequence[KernelLike] | None

EXACT_ROWS = 4000  # the most transitions of an exact fit, whose kernel matrix then takes 128 MB
SPARSE_CENTERS = 1000  # a sparse fit of a million transitions then takes about a minute
CHUNK_ROWS = 2048  # transitions whose features are held at once: 16 MB with 1,000 centres
_LOW_END = 0.02  # the quantile that counts as the low end of the values. Their minimum is often an artefact of the fit


class KernelMethod(Method, abstract=True):
    """V(s) = Σⱼ wⱼ·k(s, cⱼ), or Q(s, a) = Σⱼ wⱼ·k(s, cⱼ)·k(a, aⱼ).

    Args:
        kernel: Any function from ``(n, d)`` and ``(m, d)`` states to ``(n, m)`` values, or a list of them to choose
            from by held-out error. None is a Gaussian with tuned widths. The method works on its own float64 copy.
        gamma, n_actions, model, seed: As for `Method`.
        max_centers: The method is exact up to this many transitions. With more it is sparse, with at most this many
            centres. By default it is exact up to 4,000 transitions, and has at most 1,000 centres beyond.
        tolerance: Makes the method sparse at any size. A state becomes a centre only if its squared distance from the
            span of the centres is more than this share of k(s, s): the test of approximate linear dependence.

    Attributes:
        weights: ``(m,)``. Empty until there has been data.
        prior_mean: A constant that is added to every value, and so the value far from the data.
        support: Where the data of the last ``fit`` tried each action. An untried action is valued below the others.
    """

    weights: Tensor
    prior_mean: Tensor
    rows: Tensor  # the `Steps.table` of the transitions that the method keeps: all of them, or a sample

    def __init__(
        self,
        kernel: Kernels = None,
        *,
        gamma: float,
        n_actions: int | None = None,
        max_centers: int | None = None,
        tolerance: float | None = None,
        model: Model | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(gamma=gamma, n_actions=n_actions, model=model, seed=seed)
        self.kernel = kernel
        self.max_centers = None if max_centers is None else check_count("max_centers", max_centers)
        self.tolerance = None if tolerance is None else check_number("tolerance", tolerance, 0, 0.999)
        if not self._kernels():
            raise ValueError("kernel must be a kernel or a list of at least one, got an empty list.")
        self._choice = 0
        self.dictionary = Dictionary(self._state_kernel(0), torch.ones(1, 1, dtype=torch.float64))
        self.support = Support()
        self.register_fitted("weights", "rows")
        self.register_buffer("prior_mean", torch.zeros((), dtype=torch.float64))

    @property
    def fitted_kernel(self) -> Kernel:
        """The kernel on states that the last fit used, with its tuned widths."""
        return self.dictionary.kernel

    @property
    def centers(self) -> Tensor:
        """The ``(m, d)`` states at which the kernels are centred."""
        d = self.bound_spaces.state_size
        return self.dictionary.centers.reshape(-1, d + len(self.dictionary.action_gram))[:, :d]

    def units(self) -> tuple[Tensor, Tensor] | None:
        widths = self.fitted_kernel.widths_at(self.centers) if 0 < len(self.weights) <= SPARSE_CENTERS else None
        return None if widths is None else (self.centers, widths)

    def histograms(self) -> dict[str, Tensor]:
        return {"basis/weights": self.weights}

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"choice": self._choice}

    def _make_room(self, state: dict[str, Any], prefix: str) -> None:
        super()._make_room(state, prefix)
        self._choice = state.get(f"{prefix}_extra_state", {}).get("choice", 0)
        self.dictionary = Dictionary(self._state_kernel(self._choice), self.dictionary.action_gram)

    def _values(self, state: Tensor) -> Tensor:
        return self.support.lower(self._estimates(state), state)

    def _estimates(self, state: Tensor) -> Tensor:
        """The values before untried actions are lowered."""
        return self._expand(state, self.weights) + self.prior_mean

    def _support_of(self, sample: Steps) -> Support:
        """Where each action was tried. With a kernel between actions, no action counts as untried."""
        shares = self.dictionary.action_gram.tril(-1).any()
        return Support.of(sample.state, None if shares else sample.action, self.n_actions)

    def _expand(self, state: Tensor, weights: Tensor) -> Tensor:
        """The function that ``weights`` on the centres give, shaped like the method's values."""
        if not len(weights):
            return state.new_zeros((len(state), self.n_actions) if self.n_actions else len(state))
        values = self.dictionary.values(state, weights)
        return values if self.n_actions else values[:, 0]

    def _points(self, state: Tensor) -> Tensor:
        """The ``(n·outputs, d + outputs)`` points of each state with each action."""
        actions = torch.eye(self.n_actions or 1, dtype=state.dtype, device=state.device)
        return torch.cat([state.repeat_interleave(len(actions), 0), actions.repeat(len(state), 1)], 1)

    @property
    def _kept(self) -> Steps:
        d = self.bound_spaces.state_size
        return Steps(self.rows.reshape(-1, 2 * (d + (self.n_actions or 1)) + 2), d)

    def _kernels(self) -> list[Kernel]:
        given = self.kernel if isinstance(self.kernel, Sequence) else [self.kernel]
        with self.device:
            return [GaussianKernel() if kernel is None else as_kernel(kernel) for kernel in given]

    def _state_kernel(self, choice: int) -> Kernel:
        kernel = copy.deepcopy(self._kernels()[choice]).to(self.device, torch.float64).requires_grad_(False)
        return kernel.state_kernel if isinstance(kernel, StateActionKernel) and self.n_actions else kernel

    def _check_state_kernel(self, reason: str) -> None:
        """Refuse a kernel on actions, in a method that has no use for one."""
        if any(isinstance(kernel, StateActionKernel) and kernel.action_kernel for kernel in self._kernels()):
            raise ValueError(f"kernel must be a kernel on states, because {type(self).__name__} {reason}.")

    def _candidates(self) -> list[Dictionary]:
        """A dictionary with no centres for each kernel."""
        actions, candidates = self._actions(), []
        for choice, kernel in enumerate(self._kernels()):
            action_gram = torch.eye(len(actions), dtype=torch.float64, device=self.device)
            if isinstance(kernel, StateActionKernel) and self.n_actions:
                action_gram = kernel.action_gram(actions, actions)
            candidates.append(Dictionary(self._state_kernel(choice), action_gram))
        return candidates

    def _actions(self) -> Tensor:
        """Each output's action as a vector: its index, or its point in a Box space."""
        return (self.bound_spaces.actions if self.n_actions else ActionSpace(1)).vectors().to(self.device)

    def _steps(self, data: Transitions, policy: Policy | None) -> Steps:
        return Steps.of(data, Backup.of(data, policy, gamma=self.gamma, n_actions=self.n_actions))

    def _stream(self, batches: Iterable[Transitions], policy: Policy | None) -> Iterator[Steps]:
        return (self._steps(batch, policy) for batch in batches)

    def _survey(self, stream: Iterable[Steps], ranks: Communicator) -> tuple[int, Steps]:
        """The number of transitions, and a sample to choose centres from: all of them, if the fit can be exact."""
        count, sample = survey(stream, max(2 * EXACT_ROWS, 4 * self._capacity), self._generator())
        ranks.check_same((count, sample.thinned(16).table.tolist()))
        return count, sample

    def _is_exact(self, rows: int) -> bool:
        return self.tolerance is None and rows <= (self.max_centers or EXACT_ROWS)

    @property
    def _capacity(self) -> int:
        return self.max_centers or SPARSE_CENTERS

    def _tolerance_for(self, noise: float, dictionary: Dictionary, points: Tensor) -> float:
        """The dictionary's tolerance. By default it is so far below the regulariser that it changes no value."""
        size = float(dictionary.diagonal(points[spread_rows(len(points), 256, points.device)]).mean())
        default = 1e-6 * min(noise / size, 1) if size else 0
        return max(default if self.tolerance is None else self.tolerance, FINEST)

    def _check_room(self, weights: int, matrices: int) -> None:
        remedy = "Lower max_centers, which makes the method sparse."
        check_memory(f"A kernel fit with {weights:,} weights", matrices * weights**2, remedy, device=self.device)

    def _report(self, sample: Steps) -> Diagnostics:
        """The size of the dictionary, and the RMS TD error on up to 128 transitions."""
        errors = sample.reward
        if len(self.weights) and len(sample := sample.thinned(128)):
            now, after = self.dictionary.apply_to(torch.cat([sample.point, sample.next_point]), self.weights).chunk(2)
            errors = sample.centered(self.prior_mean, self.gamma).reward + self.gamma * after - now
        return {
            "value/bellman_error": root_mean_square(errors) if len(errors) else 0,
            "basis/n_active": len(self.weights),
        }


def pessimistic_prior_mean(reward: Tensor, terminated: Tensor, gamma: float) -> Tensor:
    """A low first guess of the prior mean: the median reward for ever, or the mean terminal reward if that is less."""
    forever = reward.median() / (1 - gamma) if gamma < 1 else reward.new_zeros(())
    return forever.minimum(reward[terminated].mean()) if terminated.any() else forever


def prior_shift(values: Tensor, kept: Tensor) -> Tensor:
    """How far to move a prior mean, so that it lies at the low end of the values that it leads to.

    A regulariser pulls every backup towards the prior mean. A prior mean far below the values would dominate them, and
    one above them would reward a policy for leaving the data.

    Args:
        values: The values at the data, minus the prior mean.
        kept: The share of each value that comes from the data. ``values`` fall by this if the prior mean rises by 1.
    """
    usable = kept > 1e-9  # the others do not depend on the data, or come from a model that diverges
    return (values / kept)[usable].quantile(_LOW_END) if 2 * usable.sum() > len(kept) else values.new_zeros(())
