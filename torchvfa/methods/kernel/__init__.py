"""Value functions that are sums of kernels at sampled states."""

from torchvfa.methods.kernel.decomposition import BellmanError
from torchvfa.methods.kernel.gptd import GPSARSA, GPTD
from torchvfa.methods.kernel.model import KLSTD, KernelModel

__all__ = ["GPSARSA", "GPTD", "KLSTD", "BellmanError", "KernelModel"]
