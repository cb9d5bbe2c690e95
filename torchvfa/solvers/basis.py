"""The basis of Lemke's method: its active variables, and the inverse of their equations, updated at each pivot."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvfa.solvers.problem import Problem
from torchvfa.solvers.wrappers import Signed

FREE = -1  # marks a slot with no variable, and indexes a slack whose rate is always zero
_WORTH_HALVING = 150_000  # entries in the columns, from which it pays to multiply by only half of a `Signed` system


class ActiveBasis:
    """The active variables, and the direction in which they and the level t move while their slacks stay zero.

    The unknowns are stored in *slots*. Slot 0 holds t, and every other slot holds one active variable or is free. With
    m active variables there are m equations in m + 1 unknowns. One more equation, which moves the *driving variable* at
    unit rate, makes the system square. Its matrix stays invertible where the active block of M is singular, so neither
    a turn of the path nor an exchange of dependent columns is a special case.

    The driving variable, ``driver``, is encoded as v for the slack of variable v, and as ~s for the unknown in slot s.

    Attributes:
        variables, rows: The variable in each slot, as a list and as a tensor.
        active: The same variables, as a set.
        columns: ``(slots, N + 1)``, the effect of each unknown on each slack.
        edges: ``(slots, slots)``. Row s is the move of the unknowns that raises only the slack of slot s.
        direction: ``(slots,)``, the move that raises only the driving variable, or lowers it if it is t. It is updated
            in place, except by `grow`.
    """

    def __init__(self, problem: Problem, cover: Tensor, rows: Tensor, driver: int) -> None:
        self._system, self._unit, self.driver = problem.system, problem.unit, driver
        self.variables, self.rows = rows.tolist(), rows.clone()
        self.active, size = set(self.variables) - {FREE}, len(self.variables)
        self.free = [slot for slot in range(size - 1, 0, -1) if self.variables[slot] == FREE]
        self._hold(cover.new_zeros(size, cover.shape[0] + 1), cover.new_zeros(size, size))
        self._block: Tensor | None = None  # the equations of the active slacks, kept only for `refine`
        self._slack_columns[0], self.direction = cover, cover.new_zeros(size)
        if self.active:
            slots = self.slots()
            self._slack_columns[slots] = self._system.columns(rows[slots]).T
        if self.active or driver != ~0:
            self.refactor()
        else:
            self.direction[0] = -1

    def slots(self) -> Tensor:
        """The slots that hold a variable."""
        return (self.rows != FREE).nonzero()[:, 0]

    def grow(self) -> None:
        """Add free slots."""
        size = len(self.variables)
        extra = max(24, size // 6)
        self.variables += [FREE] * extra
        self.free += range(size + extra - 1, size - 1, -1)
        self.rows, self.direction = pad(self.rows, (0, extra), value=FREE), pad(self.direction, (0, extra))
        self._hold(pad(self.columns, (0, 0, 0, extra)), pad(self.edges, (0, extra, 0, extra)))
        self._block = None if self._block is None else pad(self._block, (0, extra, 0, extra))

    def rates(self, out: Tensor) -> Tensor:
        """How fast each slack changes along the direction."""
        if self._upper_half is None:
            return torch.mv(self._equations, self.direction, out=out)
        half = torch.mv(self._upper_half, self.direction[1:])
        torch.cat([half, -half], out=out[:-1])
        return out.addcmul_(self._equations[:, 0], self.direction[0])

    def enter(self, variable: int, rate: Tensor) -> int:
        """Activate a variable whose slack fell to zero at ``rate``, and make it the driver. Returns its slot."""
        slot = self.free.pop()
        torch.mv(self.edges, self._equations[variable], out=self._effects)[slot] = -1
        self.edges.addcmul_(self._effects_upright, self.direction.div_(rate), value=-1)
        self.rows[slot] = self.variables[slot] = variable
        self.active.add(variable)
        self._system.write_column(variable, self._slack_columns[slot])
        disturbance = self.columns[slot].take(self.rows)
        self.direction.addmv_(self._moves, disturbance, beta=0, alpha=-1)[slot] = 1
        self.driver = ~slot
        if self._block is not None:
            self._block[slot], self._block[:, slot] = self._equations[variable], disturbance
            self.refine()
        return slot

    def leave(self, slot: int) -> int:
        """Deactivate the variable in ``slot``, and make its slack the driver. Returns the variable."""
        effects, edge = self._moves[slot], self.edges[slot]
        torch.div(effects, self.direction[slot], out=self._effects)
        self.edges.addcmul_(self._effects_upright, self.direction, value=-1)
        effects.zero_()
        self.direction.copy_(edge)
        edge.zero_()
        self.driver = self.variables[slot]
        self.rows[slot] = self.variables[slot] = FREE
        self.active.remove(self.driver)
        self.free.append(slot)
        if self._block is not None:
            self._block[slot] = 0
            self.refine()
        return self.driver

    def refine(self) -> None:
        """Apply a step of iterative refinement to the direction, now and after every later pivot."""
        if self._block is None:
            self._block = self._equations[self.rows]
        self.direction.addmv_(self._moves, torch.mv(self._block, self.direction), alpha=-1)

    def refactor(self) -> None:
        """Recompute the edges and the direction from the columns, which removes accumulated rounding error."""
        equations, units, taken = self._equations[self.rows], self._unit[self.rows], self.rows != FREE
        if self.driver >= 0:
            equations[0], units[0] = self._equations[self.driver], self._unit[self.driver]
        else:
            equations[0, ~self.driver], units[0] = -1 if self.driver == ~0 else 1, 1
        taken[0] = True
        equations.div_(units[:, None]).mul_(taken).diagonal().add_(~taken)
        torch.mul(torch.linalg.inv_ex(equations).inverse, taken / units, out=self._moves)
        self.direction.copy_(self.edges[0])
        self.edges[0] = 0

    def _hold(self, columns: Tensor, edges: Tensor) -> None:
        """Store the matrices, and views of them, because creating a view costs as much as an operation on it."""
        self.columns, self._equations, self._slack_columns = columns, columns.T, columns[:, :-1]
        self.edges, self._moves, self._effects = edges, edges.T, edges.new_empty(edges.shape[0])
        self._effects_upright = self._effects.unsqueeze(1)
        halved = isinstance(self._system, Signed) and columns.numel() > _WORTH_HALVING
        self._upper_half = self._equations[: columns.shape[1] // 2, 1:] if halved else None  # the lower is its negative
