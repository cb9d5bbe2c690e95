"""Kernel least-squares temporal differences (Xu et al., 2005)."""

from torchvfa.methods.core.lookahead import Model
from torchvfa.methods.kernel.base import Kernels
from torchvfa.methods.kernel.model import KernelModel


class KLSTD(KernelModel):
    """Kernel LSTD (Xu et al., 2005), which is `KernelModel` with no regulariser, w = (K − γK′)⁻¹r.

    States that repeat share a centre. If K is numerically singular beyond that, the formula would only amplify noise.
    Then, unless ``tolerance`` is given, the dictionary is cut to the size with the least held-out error, and
    further until the model converges.

    Args:
        kernel, gamma, n_actions, max_centers, tolerance, model, seed: As for `KernelMethod`.
    """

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
        super().__init__(
            kernel,
            gamma=gamma,
            n_actions=n_actions,
            max_centers=max_centers,
            tolerance=tolerance,
            model=model,
            seed=seed,
        )
        self.reward_noise = self.transition_noise = 0.0
