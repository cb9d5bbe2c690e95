"""The working state of value pursuit: a dictionary's atoms at the data, and the regression on those selected."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from torchvfa.linalg import cholesky_solver, thin_product
from torchvfa.solvers import System, omp

# An action's data may reach only an atom's tail, and a weight fitted there would make a spike at the atom's centre.
_DIFFERENCE_RIDGE = 30  # times the ridge


class AtomTable:
    """The values of a dictionary's atoms (candidate features) at the states and next states of some transitions.

    The transitions are sorted by action. Atom 0 is the constant.

    Args:
        sizes: The number of transitions of each action.
        capacity, max_selected: The most atoms in the dictionary, and in use.
        ridge: Added to the mean square of each atom. It is larger for each action's difference from the rest.
            Atoms should be at most about one in size.
        device: Where the table is kept.

    Attributes:
        selected: The atoms in use, in the order of their selection.
        factor: The lower Cholesky factor of their Gram matrix.
    """

    def __init__(self, sizes: list[int], capacity: int, max_selected: int, ridge: float, device: torch.device) -> None:
        self.sizes, self.n, self.count = sizes, sum(sizes), 0
        self.selected = torch.zeros(0, dtype=torch.int64, device=device)
        self._ridge = ridge
        self._atoms = torch.empty(2, capacity, self.n, dtype=torch.float64, device=device)
        self._chosen = self._atoms.new_empty(2, max_selected, self.n)
        self._gram = self._atoms.new_empty(capacity, capacity)
        self._blocks = self._atoms.new_empty(len(sizes), 0, 0)  # the selected atoms' Gram matrix within each action
        self.extend([self._atoms.new_ones(2, 1, self.n)])
        self._adopt(self.selected.new_zeros(1))

    @property
    def room(self) -> int:
        """How many more atoms may be selected."""
        return self._chosen.shape[1] - len(self.selected)

    def extend(self, chunks: Iterable[Tensor]) -> None:
        """Add ``m`` atoms to the dictionary, given at the states and next states in ``(2, m, size)`` chunks."""
        row = 0
        for chunk in chunks:
            new = slice(self.count, self.count + chunk.shape[1])
            self._atoms[:, new, row : row + chunk.shape[2]] = chunk
            row += chunk.shape[2]
        self.count = new.stop
        atoms = self._atoms[0, : self.count]
        self._gram[: self.count, new] = products = atoms @ atoms[new].T / self.n
        self._gram[new, : self.count] = products.T

    def select(self, errors: Tensor, count: int, penalty: float) -> int:
        """Take up to ``count`` more atoms by OMP on the ``(n,)`` errors, and return how many.

        Of the nested fits it keeps the one that minimises the squared error plus a cost for each atom. That is
        ``penalty`` times an atom's expected gain on pure noise, plus a margin of log n because it is the best of many.
        """
        shares = errors.new_tensor(self.sizes).clamp_min(1) / self.n
        vector = self._means(self._atoms[0, : self.count], errors).T / shares.sqrt()
        system = _Remainder(self._gram[: self.count, : self.count], vector, self._ridge, self.selected, self.factor)
        pursuit = omp(system, max_features=min(count, self.room), score="projected")
        price = penalty * errors.var(correction=0) * (len(self.sizes) + math.log(self.n)) / self.n
        best = int(torch.cat([errors.new_zeros(1), pursuit.gains - price]).cumsum(0).argmax())
        if best:
            self._adopt(pursuit.order[:best])
        return best

    def values(self, weights: Tensor, *, successors: bool) -> Tensor:
        """``(n_actions, n)``, from the ``(selected, n_actions)`` weights."""
        return thin_product(weights.T, self._chosen[int(successors), : len(weights)])

    def regress(self, targets: Tensor) -> Tensor:
        """The weights that fit ``(n,)`` targets: one value for all actions, then each action's difference from it.

        So the ridge shrinks the differences, and an action follows the others where it has no data. `ActionRidge`
        solves the two stages jointly, but with inverses that would have to be formed again whenever an atom is added.
        """
        means = self._means(self._chosen[0, : len(self.selected)], targets)[..., None]
        shared = self._solve(means.sum(0))
        return shared + self._solve_blocks(means - self._blocks @ shared)[..., 0].T

    def _means(self, atoms: Tensor, targets: Tensor) -> Tensor:
        parts = zip(atoms.split(self.sizes, 1), targets.split(self.sizes), strict=True)
        return torch.stack([part @ target for part, target in parts]) / self.n

    def _adopt(self, new: Tensor) -> None:
        before, self.selected = len(self.selected), torch.cat([self.selected, new])
        self._chosen[:, before : len(self.selected)] = self._atoms[:, new]
        parts = self._chosen[0, : len(self.selected)].split(self.sizes, 1)
        border = torch.stack([part @ part[before:].T for part in parts]) / self.n
        self._blocks = torch.cat([torch.cat([self._blocks, border[:, :before].mT], 1), border], 2)
        ridge = self._blocks.new_full(self.selected.shape, self._ridge).diag()
        self._solve_blocks = cholesky_solver(torch.linalg.cholesky(self._blocks + _DIFFERENCE_RIDGE * ridge))
        ridge[0, 0] = 0
        self.factor = torch.linalg.cholesky(self._blocks.sum(0) + ridge)
        self._solve = cholesky_solver(self.factor)


class _Remainder(System):
    """The regression on each atom's part that is orthogonal to the selected atoms, given their Cholesky factor."""

    symmetric, column_cost = True, 0

    def __init__(self, gram: Tensor, vector: Tensor, ridge: float, selected: Tensor, factor: Tensor) -> None:
        self._gram, self._ridge = gram, ridge
        self._free = vector.new_ones(len(vector)).index_fill_(0, selected, 0)
        self._along = torch.linalg.solve_triangular(factor, gram[selected], upper=False) * self._free
        known = torch.linalg.solve_triangular(factor, vector[selected], upper=False)
        self.vector = (vector * self._free[:, None] - self._along.T @ known).squeeze(1)
        squares = gram.diagonal() + ridge - self._along.square().sum(0)
        self._norms = (squares * self._free).clamp_min(0).sqrt()

    def columns(self, index: Tensor) -> Tensor:
        rows = torch.addmm(self._gram[index] * self._free, self._along[:, index].T, self._along, alpha=-1)
        return rows.scatter_add_(1, index[:, None], torch.full_like(rows[:, :1], self._ridge)).T

    def norms(self) -> Tensor:
        return self._norms
