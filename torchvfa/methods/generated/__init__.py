"""Methods that generate their features from their own errors and values."""

from torchvfa.methods.generated.bebf import BEBF
from torchvfa.methods.generated.cbebf import CBEBF
from torchvfa.methods.generated.regression import SparseRBFRegressor
from torchvfa.methods.generated.value_pursuit import ValuePursuit

__all__ = ["BEBF", "CBEBF", "SparseRBFRegressor", "ValuePursuit"]
