"""The input of `draw`: a value function with its visited states, and the importance of each state variable."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import gymnasium.spaces as gym
import numpy as np
import torch
from torch import Tensor

from torchvfa.data.sampling import spread_rows
from torchvfa.functional import state_values
from torchvfa.functional.actions import greedy_actions

VALUE, POLICY = "value/function", "policy/greedy_action"
_SHUFFLED_STATES = 8192  # summed over variables: about as many states as the pictures themselves evaluate
_MOST_SHUFFLED = 1024  # variables, which leaves eight states for each. Any after these count as unimportant
_BATCH_ENTRIES = 2**22  # 32 MB of states


class Variable(NamedTuple):
    """A state variable: one entry of a flat state, or the one-hot block of a Discrete space with that ``start``."""

    name: str
    columns: slice
    start: int | None = None

    def read(self, states: Tensor) -> Tensor:
        """Its ``(n,)`` values."""
        block = states[:, self.columns]
        return block[:, 0] if self.start is None else (block.argmax(1) + self.start).to(states)


@dataclass
class Subject:
    """A value function and the states that it has visited.

    Args:
        values: A function from ``(n, d)`` float64 states on the CPU to V, ``(n,)``, or Q, ``(n, n_actions)``.
        states: ``(n, d)``, a sample of the visited states.
        policy: A function from states and their masks (or None) to ``(n,)`` action indices or ``(n, m)`` continuous
            actions. By default it is greedy in Q.
        units: The ``(k, d)`` centres and widths of the radial basis functions.
        state_names, action_names: A name for each state variable, and for each action or action dimension.
        masks: The ``(n, n_actions)`` action masks of ``states``.
        space: The observation space that was flattened. Each Discrete part of it is drawn as one variable.
        maps: A function from states to other ``(n,)`` quantities to draw, by log key.
        curves: Line plots by log key, each as the x axis's label, ``(m,)`` x values and ``(m, lines)`` y values.
    """

    values: Callable[[Tensor], Tensor]
    states: Tensor
    policy: Callable[[Tensor, Tensor | None], Tensor] | None = None
    units: tuple[Tensor, Tensor] | None = None
    state_names: Sequence[str] | None = None
    action_names: Sequence[str] | None = None
    masks: Tensor | None = None
    space: gym.Space | None = None
    maps: Callable[[Tensor], dict[str, Tensor]] = lambda _: {}
    curves: dict[str, tuple[str, Tensor, Tensor]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.states = self.states.detach().to("cpu", torch.float64)
        self.masks = None if self.masks is None else self.masks.cpu()

    @cached_property
    def variables(self) -> list[Variable]:
        """The state variables. They take their names from ``state_names`` if that has one for each."""
        parts = list(_parts(self.space or gym.Box(0, 1, self.states.shape[1:]), "state"))
        given = self.state_names if self.state_names and len(self.state_names) == len(parts) else None
        edges = itertools.pairwise(itertools.accumulate((size for _, size, _ in parts), initial=0))
        return [
            Variable(str(given[i]) if given else name, slice(*edge), start)
            for i, ((name, _, start), edge) in enumerate(zip(parts, edges, strict=True))
        ]

    @torch.no_grad()
    def answers(self, states: Tensor, masks: Tensor | None) -> dict[str, Tensor]:
        """The value of each state and, if there is a policy, its action, by log key."""
        values = self.values(states).to("cpu", torch.float64)
        answers = {VALUE: state_values(values, mask=masks) if values.ndim == 2 else values}
        if self.policy:
            answers[POLICY] = self.policy(states, masks).cpu()
        elif values.ndim == 2:
            answers[POLICY] = greedy_actions(values, masks)
        return answers

    @cached_property
    def importances(self) -> dict[str, Tensor]:
        """Each variable's permutation importance (Breiman, 2001) for the value and for the action, by log key.

        That is the mean change in the output when the variable is shuffled among the visited states, normalised to sum
        to 1 over the variables.
        """
        variables = self.variables[:_MOST_SHUFFLED]
        rows = spread_rows(len(self.states), min(_SHUFFLED_STATES // len(variables), 512), self.states.device)
        states, masks = self.states[rows], None if self.masks is None else self.masks[rows]
        others = states[torch.randperm(len(states), generator=torch.Generator().manual_seed(0))]
        usual = self.answers(states, masks)
        changes = {key: torch.zeros(len(self.variables), dtype=torch.float64) for key in usual}
        for group in torch.arange(len(variables)).split(max(_BATCH_ENTRIES // states.numel(), 1)):
            trials = states.repeat(len(group), 1, 1)
            for trial, i in zip(trials, group.tolist(), strict=True):
                trial[:, variables[i].columns] = others[:, variables[i].columns]
            answers = self.answers(trials.flatten(0, 1), None if masks is None else masks.repeat(len(group), 1))
            for key, answer in answers.items():
                after, before = answer.reshape(len(group), -1), usual[key].flatten()
                change = (after - before).abs() if after.is_floating_point() else after != before
                changes[key][group] = change.double().mean(1)
        return {key: (change / change.sum()).nan_to_num(0) for key, change in changes.items()}

    def ranking(self) -> list[int]:
        """The indices of the variables, the most important first."""
        return torch.stack(list(self.importances.values())).sum(0).argsort(descending=True, stable=True).tolist()


def _parts(space: Any, name: str) -> Iterator[tuple[str, int, int | None]]:
    """The name, width and first value of each variable, in the order in which Gymnasium flattens a space."""
    if isinstance(space, gym.Discrete):
        yield name, int(space.n), int(space.start)
    elif isinstance(space, gym.Dict):
        for key, part in space.items():
            yield from _parts(part, str(key) if name == "state" else f"{name}.{key}")
    elif isinstance(space, gym.Tuple):
        for i, part in enumerate(space):
            yield from _parts(part, f"{name}[{i}]")
    elif isinstance(space, gym.MultiDiscrete):
        for i, (size, start) in enumerate(zip(space.nvec.flat, space.start.flat, strict=True)):
            yield f"{name}[{i}]", int(size), int(start)
    else:
        size = int(np.prod(space.shape))
        yield from ((f"{name}[{i}]" if size > 1 else name, 1, None) for i in range(size))
