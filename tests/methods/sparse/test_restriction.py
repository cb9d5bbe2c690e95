import pytest
import torch
from torch.testing import assert_close

from torchvfa.methods.sparse.restriction import selected_features
from torchvfa.nn import RBF, Concat, Constant, RBFGrid, TileCoding


def grid(**options):
    return RBFGrid([0, 0], [1, 1], [2, 3], **options)


@pytest.mark.parametrize(
    "features",
    [
        grid(),
        grid(normalize=True),
        RBF(torch.rand(13, 2), 0.4),
        Concat([Constant(2), TileCoding([0, 0], [1, 1]), grid()]),
        Concat([RBFGrid([0], [1], 4), RBFGrid([0], [1], 9)], split=True),
    ],
)
def test_selected_features_are_columns_of_all_of_them(features):
    state = 3 * torch.rand(50, 2).double() - 1
    everything = features(state).to_dense()
    index = torch.tensor([0, 5, everything.shape[1] - 2])
    assert_close(selected_features(features, state, index), everything[:, index], check_dtype=False)


def test_other_units_are_not_evaluated():
    features = grid()
    features.centers[1:] = torch.nan
    assert selected_features(Concat([features]), torch.rand(5, 2), torch.tensor([0])).isfinite().all()
