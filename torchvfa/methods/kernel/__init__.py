"""Value functions that are sums of kernels at sampled states."""

from torchvfa.methods.kernel.decomposition import BellmanError
from torchvfa.methods.kernel.gprl import GPRL
from torchvfa.methods.kernel.gptd import GPSARSA, GPTD
from torchvfa.methods.kernel.klspi import KLSPI
from torchvfa.methods.kernel.model import KLSTD, KernelModel

__all__ = ["GPRL", "GPSARSA", "GPTD", "KLSPI", "KLSTD", "BellmanError", "KernelModel"]
