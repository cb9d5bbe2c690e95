"""Value functions that are sums of kernels at sampled states."""

from torchvfa.methods.kernel.decomposition import BellmanError
from torchvfa.methods.kernel.gprl import GPRL
from torchvfa.methods.kernel.gpsarsa import GPSARSA
from torchvfa.methods.kernel.gptd import GPTD
from torchvfa.methods.kernel.klspi import KLSPI
from torchvfa.methods.kernel.klstd import KLSTD
from torchvfa.methods.kernel.model import KernelModel

__all__ = ["GPRL", "GPSARSA", "GPTD", "KLSPI", "KLSTD", "BellmanError", "KernelModel"]
