"""The algorithms. Each is an ``nn.Module`` that is also the value function it learns."""

from torchvfa.methods.adaptive import AdaptiveQ, EquiGradientTD
from torchvfa.methods.averaging import KBRL, InterpolatedQ
from torchvfa.methods.base import DivergenceError, Method
from torchvfa.methods.generated import BEBF, CBEBF, SparseRBFRegressor, ValuePursuit
from torchvfa.methods.iteration import policy_iteration
from torchvfa.methods.kernel import GPRL, GPSARSA, GPTD, KLSPI, KLSTD, BellmanError, KernelModel
from torchvfa.methods.last_layer import refit_last_layer
from torchvfa.methods.linear import BRM, LSPE, LSTD, Estimate, FittedQ, LinearMethod, estimate_return, pair_up
from torchvfa.methods.online import GTD2, SARSA, TD, TDC, Stability, td_stability
from torchvfa.methods.sparse import LARSTD, LCTD, OMPBRM, OMPTD, PolicyPath, lc_mpi

__all__ = [
    "BEBF",
    "BRM",
    "CBEBF",
    "GPRL",
    "GPSARSA",
    "GPTD",
    "GTD2",
    "KBRL",
    "KLSPI",
    "KLSTD",
    "LARSTD",
    "LCTD",
    "LSPE",
    "LSTD",
    "OMPBRM",
    "OMPTD",
    "SARSA",
    "TD",
    "TDC",
    "AdaptiveQ",
    "BellmanError",
    "DivergenceError",
    "EquiGradientTD",
    "Estimate",
    "FittedQ",
    "InterpolatedQ",
    "KernelModel",
    "LinearMethod",
    "Method",
    "PolicyPath",
    "SparseRBFRegressor",
    "Stability",
    "ValuePursuit",
    "estimate_return",
    "lc_mpi",
    "pair_up",
    "policy_iteration",
    "refit_last_layer",
    "td_stability",
]
