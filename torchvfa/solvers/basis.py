"""The factor update: the active variables of a walk, and the inverse of their equations."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvfa.solvers.problem import Problem

FREE = -1  # marks a slot with no variable, and indexes a slack whose rate is always zero


class Basis:
    """The line along which the slacks of the active variables stay zero, while the level t varies with them.

    Slot 0 holds t, and every other slot one active variable or nothing. With m variables active there are m equations
    in m + 1 unknowns; one more, which moves the *driver* at unit rate, makes them square. That matrix stays invertible
    where M's active block is singular, so folds and exchanges of dependent columns need no rule of their own.

    Slacks are held in their units. A driver or blocker is named by a number: v for the slack of variable v, and ~s for
    the unknown in slot s.

    Attributes:
        variables, rows: The variable in each slot, as a list and as a tensor.
        columns: ``(slots, N + 1)``: what a unit of each unknown adds to each slack.
        edges: ``(slots, slots)``: row s is the move that raises the slack of slot s alone.
        direction: ``(slots,)``: the move that raises the driver alone, or lowers it if it is t.
    """

    def __init__(self, problem: Problem, cover: Tensor, variables: list[int], driver: int) -> None:
        self._system, self._per_unit = problem.system, problem.unit.reciprocal()
        self.variables, self.driver = list(variables), driver
        self.rows = torch.tensor(variables, device=cover.device)
        self.free = [slot for slot in range(len(variables) - 1, 0, -1) if variables[slot] == FREE]
        self._hold(cover.new_zeros(len(variables), len(cover) + 1))
        torch.mul(cover, self._per_unit, out=self._slack_columns[0])
        self.edges, self.direction = cover.new_zeros(len(variables), len(variables)), cover.new_zeros(len(variables))
        if len(self.free) + 1 == len(variables) and driver == ~0:
            self.direction[0] = -1
        else:
            slots = (self.rows != FREE).nonzero()[:, 0]
            self._slack_columns[slots] = self._system.columns(self.rows[slots]).T * self._per_unit
            self.refactor()

    def __len__(self) -> int:
        return len(self.variables) - len(self.free) - 1

    def grow(self) -> None:
        """Add free slots."""
        size = len(self.variables)
        extra = max(16, size // 4)
        self.variables += [FREE] * extra
        self.free += range(size + extra - 1, size - 1, -1)
        self.rows, self.direction = pad(self.rows, (0, extra), value=FREE), pad(self.direction, (0, extra))
        self.edges = pad(self.edges, (0, extra, 0, extra))
        self._hold(pad(self.columns, (0, 0, 0, extra)))

    def rates(self, out: Tensor) -> Tensor:
        """How fast each slack changes along the direction."""
        return torch.mv(self._transposed, self.direction, out=out)

    def enter(self, variable: int, rate: Tensor) -> int:
        """Hold at zero the slack that fell at ``rate``, and drive its variable instead. Returns the slot."""
        slot = self.free.pop()
        effects = torch.mv(self.edges, self._transposed[variable])
        effects[slot] = -1
        self.edges.addr_(effects, self.direction.div_(rate), alpha=-1)
        self.rows[slot] = self.variables[slot] = variable
        torch.mul(self._system.column(variable), self._per_unit, out=self._slack_columns[slot])
        self.direction.addmv_(self.edges.T, self.columns[slot].take(self.rows), beta=0, alpha=-1)
        self.direction[slot] = 1
        self.driver = ~slot
        return slot

    def leave(self, slot: int) -> int:
        """Hold the variable in ``slot`` where it is, and drive its slack instead. Returns the variable."""
        effects = self.edges[:, slot]
        self.edges.addr_(effects / self.direction[slot], self.direction, alpha=-1)
        effects.zero_()
        self.direction.copy_(self.edges[slot])
        self.edges[slot].zero_()
        self.driver = self.variables[slot]
        self.rows[slot] = self.variables[slot] = FREE
        self.free.append(slot)
        return self.driver

    def refine(self, errors: Tensor) -> None:
        """Correct the direction, given the rates of the active slacks, which should be zero."""
        self.direction.addmv_(self.edges.T, errors, alpha=-1)

    def refactor(self) -> None:
        """Recompute the edges and the direction from the columns, which sheds the rounding of past updates."""
        equations = self._transposed[self.rows]
        if self.driver >= 0:
            equations[0] = self._transposed[self.driver]
        else:
            equations[0, ~self.driver] = -1 if self.driver == ~0 else 1
        equations[:, self.free] = 0
        equations[self.free, self.free] = 1
        self.edges = torch.linalg.inv_ex(equations).inverse.T.contiguous()
        self.direction = self.edges[0].clone()
        self.edges[[0, *self.free]] = 0

    def _hold(self, columns: Tensor) -> None:
        self.columns, self._transposed, self._slack_columns = columns, columns.T, columns[:, :-1]
