"""The algorithms. Each is an ``nn.Module`` that is also the value function it learns."""

from torchvfa.methods.adaptive import *
from torchvfa.methods.averaging import *
from torchvfa.methods.base import DivergenceError, Method
from torchvfa.methods.generated import *
from torchvfa.methods.iteration import *
from torchvfa.methods.kernel import *
from torchvfa.methods.linear import *
from torchvfa.methods.online import *
from torchvfa.methods.sparse import *
