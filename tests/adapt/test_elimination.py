import torch
from torch.testing import assert_close

from torchvfa.adapt import eliminate


def test_each_removal_is_the_cheapest_refit():
    phi, weights = torch.rand(40, 6).double(), torch.randn(6, 2).double()
    outputs, kept = phi @ weights, list(range(6))

    def refit(columns):
        return torch.linalg.lstsq(phi[:, columns], outputs).solution

    for _ in range(3):
        options = [[other for other in kept if other != unit] for unit in kept]
        kept = min(options, key=lambda columns: (phi[:, columns] @ refit(columns) - outputs).norm())
    removed, folded = eliminate(phi.T @ phi, weights, at_least=3)
    assert (~removed).nonzero()[:, 0].tolist() == kept
    assert_close(folded[kept], refit(kept))
    assert not folded[removed].any()


def test_units_go_while_they_cost_less_than_the_tolerance():
    removed, _ = eliminate(torch.eye(3), torch.tensor([[3.0], [1.0], [2.0]]), tolerance=4.5)
    assert removed.tolist() == [False, True, True]
