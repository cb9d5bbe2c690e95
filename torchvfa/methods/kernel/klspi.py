"""Kernel least-squares policy iteration (Xu, Hu & Lu, 2007)."""

import torch
from torch import Tensor

from torchvfa.data import Batches, Policy, Spaces
from torchvfa.inputs import check_number
from torchvfa.methods.base import Diagnostics
from torchvfa.methods.iteration import policy_iteration
from torchvfa.methods.kernel.base import KernelMethod, Kernels, check_state_kernel
from torchvfa.methods.kernel.pilot import Pilot, choose_kernel
from torchvfa.methods.kernel.steps import state_points
from torchvfa.methods.kernel.tuning import TUNING_ROWS
from torchvfa.methods.linear import LSTD


class KLSPI(KernelMethod):
    """`policy_iteration` with `LSTD`, on the features of a dictionary of states. Each action has its own weights.

    Args:
        kernel, gamma, seed: As for `KernelMethod`. Open widths are tuned as by `KernelModel`, for a random policy.
        noise: Each evaluation is a `KernelModel` with both regularisers at this value. None is tuned.
        n_actions: By default, inferred from the data.
        max_centers: The most states in the dictionary.
        tolerance: A state joins the dictionary only if that misses more than this share of its k(s, s).

    Attributes:
        weights: ``(m, n_actions)``.
    """

    controls = True

    def __init__(
        self,
        kernel: Kernels = None,
        *,
        gamma: float,
        noise: float | None = None,
        n_actions: int | None = None,
        max_centers: int | None = 300,
        tolerance: float | None = 1e-3,
        seed: int = 0,
    ) -> None:
        super().__init__(
            kernel, gamma=gamma, n_actions=n_actions, max_centers=max_centers, tolerance=tolerance, seed=seed
        )
        self.noise = None if noise is None else check_number("noise", noise, 0)
        check_state_kernel(self, "keeps separate weights for each action")

    def _infers_actions(self, spaces: Spaces) -> bool:
        return True

    def _values(self, state: Tensor) -> Tensor:
        if not len(self.weights):
            return super()._values(state)
        return self.fitted_kernel.gram(state, self.centers) @ self.weights

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        def uniform(state: Tensor) -> Tensor:
            return torch.ones(len(state), len(self._actions())) / len(self._actions())

        count, sample = self._survey(self._stream(batches, policy or uniform))
        candidates, small = self._candidates(), sample.thinned(TUNING_ROWS)
        choice = choose_kernel(candidates, small, self.gamma)
        noise = Pilot(candidates[choice], small, self.gamma).transition_noise if self.noise is None else self.noise
        dictionary = candidates[choice].on_states()
        self._check_room(min(self._capacity, count), 4)
        dictionary.cover(state_points(sample.state), self._tolerance_for(noise, candidates[choice], small), self._capacity)

        lstd = LSTD(
            lambda state: dictionary.features(state_points(state)),
            gamma=self.gamma,
            ridge=noise / count,
            n_actions=self.n_actions,
        ).to(self.device)
        if policy is None:
            data = batches.whole() if count == len(sample) else batches
            history = [lstd.fit(data, uniform), *policy_iteration(lstd, data)]
        else:
            history = [lstd.fit(batches, policy)]
        self.dictionary, self._choice, self.weights = dictionary, choice, dictionary.unwhiten(lstd.weights)
        return history[-1] | {"model/noise": noise, "policy/iterations": len(history)}
