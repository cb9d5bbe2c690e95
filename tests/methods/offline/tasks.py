"""Three tasks that simulate many episodes side by side, and the policies that make their logs."""

import torch
from torch import Tensor

from torchvfa import Transitions
from torchvfa.data import Policy, Spaces, action_probabilities


class Task:
    """A simulator on ``(n, d)`` states, with the length of its episodes and of its logs."""

    n_actions: int
    length: int
    steps: int
    names: tuple[str, ...]

    def start(self, n: int, generator: torch.Generator) -> Tensor:
        raise NotImplementedError

    def step(self, state: Tensor, action: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """The successors, the rewards and the terminations."""
        raise NotImplementedError

    def play(self, policy: Policy, episodes: int, length: int, seed: int) -> dict[str, Tensor]:
        """Columns of shape ``(episodes, length, ...)``. ``live`` is false after an episode's end."""
        generator = torch.Generator().manual_seed(seed)
        state, live, steps = self.start(episodes, generator), torch.ones(episodes, dtype=torch.bool), []
        while len(steps) < length and live.any():
            chances = action_probabilities(policy, state, self.n_actions).cumsum(1)[:, :-1]
            action = (chances <= torch.rand(episodes, 1, generator=generator)).sum(1)
            after, reward, terminated = self.step(state, action, generator)
            steps.append((state, action, reward * live, after, terminated, live))
            state, live = after, live & ~terminated
        names = "state", "action", "reward", "next_state", "terminated", "live"
        return {name: torch.stack(column, 1) for name, column in zip(names, zip(*steps, strict=True), strict=True)}

    def logs(self, policy: Policy, seed: int, steps: int | None = None) -> Transitions:
        """``steps`` transitions of ``policy``."""
        steps = steps or self.steps
        columns = self.play(policy, steps // 80 + 1, self.length, seed)
        live = columns.pop("live")
        columns["episode"] = torch.arange(len(live))[:, None].expand_as(live)
        columns["truncated"] = (torch.arange(live.shape[1]) == self.length - 1).expand_as(live)
        spaces = Spaces(len(self.names), self.n_actions, state_names=list(self.names))
        return Transitions(**{name: column[live][:steps] for name, column in columns.items()}, spaces=spaces)

    def score(self, policy: Policy, episodes: int = 400) -> float:
        """The mean return of an episode, on the same draws for every policy."""
        return float(self.play(policy, episodes, self.length, seed=10**6)["reward"].sum(1).mean())

    def value(self, policy: Policy, gamma: float = 0.99, episodes: int = 2000) -> float:
        """The expected discounted return, with no time limit."""
        reward = self.play(policy, episodes, round(7 / (1 - gamma)), seed=10**6)["reward"].mean(0)
        return float(reward @ gamma ** torch.arange(len(reward)).double())

    def noisy(self, policy: Policy, *, moved: float = 0.0, random: float = 0.0) -> Policy:
        """``policy``, with a share of its actions moved up or down by one, and a share drawn uniformly."""
        eye = torch.eye(self.n_actions, dtype=torch.float64)
        neighbours = (eye[[0, *range(len(eye) - 1)]] + eye[[*range(1, len(eye)), -1]]) / 2
        table = (1 - moved - random) * eye + moved * neighbours + random / len(eye)
        return lambda state: table[policy(state)]


class Inventory(Task):
    """``torchvfa/Inventory-v0`` with its defaults. The score is minus the mean cost of a period, after 20 of them."""

    n_actions, length, steps, names = 16, 100, 20_000, ("stock", "on_order")

    def start(self, n: int, generator: torch.Generator) -> Tensor:
        return torch.full((n, 2), 5.0, dtype=torch.float64)

    def step(self, state: Tensor, action: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        surplus = state[:, 0] - torch.poisson(torch.full_like(state[:, 0], 5), generator)
        after = torch.stack([surplus.clamp_min(0) + state[:, 1], action], 1)
        return after, -surplus.maximum(-4 * surplus), action < 0

    def score(self, policy: Policy, episodes: int = 400) -> float:
        return float(self.play(policy, episodes, 170, seed=10**6)["reward"][:, 20:].mean())

    def base_stock(self, level: int) -> Policy:
        return lambda state: (level - state.sum(1)).clamp(0, 15).long()


class Tank(Task):
    """A level to hold at zero, through a valve with five settings from −1 to 1 that acts on the flow."""

    n_actions, length, steps, names = 5, 100, 10_000, ("level", "flow")

    def start(self, n: int, generator: torch.Generator) -> Tensor:
        return (4 * torch.rand(n, 1, generator=generator).double() - 2) * torch.tensor([1, 0])

    def step(self, state: Tensor, action: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        (level, flow), valve = state.T, action / 2 - 1
        noise = 0.05 * torch.randn(len(state), generator=generator)
        after = torch.stack([level + 0.3 * flow + noise, 0.7 * flow + 0.3 * valve], 1)
        return after, -(level**2 + 0.05 * valve**2), action < 0

    def controller(self, on_level: float, on_flow: float = 0.0) -> Policy:
        return lambda state: (2 - 2 * (on_level * state[:, 0] + on_flow * state[:, 1])).round().clamp(0, 4).long()


class MountainCar(Task):
    """``MountainCar-v0``."""

    n_actions, length, steps, names = 3, 200, 3000, ("position", "velocity")

    def start(self, n: int, generator: torch.Generator) -> Tensor:
        return (0.2 * torch.rand(n, 1, generator=generator).double() - 0.6) * torch.tensor([1, 0])

    def step(self, state: Tensor, action: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        velocity = (state[:, 1] + 0.001 * (action - 1) - 0.0025 * (3 * state[:, 0]).cos()).clamp(-0.07, 0.07)
        position = (state[:, 0] + velocity).clamp(-1.2, 0.6)
        velocity = velocity.where(position > -1.2, 0)
        return torch.stack([position, velocity], 1), -torch.ones_like(position), (position >= 0.5) & (velocity >= 0)

    def pump(self, state: Tensor) -> Tensor:
        """Push the way that the car is moving."""
        return 2 * (state[:, 1] >= 0).long()

    def expert(self, state: Tensor) -> Tensor:
        """Push right within a curved band of the states. It is a tenth faster than `pump`."""
        x, velocity = state.T
        low = (0.03 - 0.09 * (x + 0.25) ** 2).minimum(0.3 * (x + 0.9) ** 4 - 0.008)
        return 2 * ((low < velocity) & (velocity < 0.07 - 0.07 * (x + 0.38) ** 2)).long()


inventory, tank, car = Inventory(), Tank(), MountainCar()
LOGS: dict[str, tuple[Task, Policy]] = {
    "inventory, base-stock 16": (inventory, inventory.base_stock(16)),
    "inventory, base-stock 20, 30% moved": (inventory, inventory.noisy(inventory.base_stock(20), moved=0.3)),
    "inventory, half random": (inventory, inventory.noisy(inventory.base_stock(16), random=0.5)),
    "tank, expert": (tank, tank.controller(2.5, 1.8)),
    "tank, proportional, 20% moved": (tank, tank.noisy(tank.controller(0.5), moved=0.2)),
    "tank, half random": (tank, tank.noisy(tank.controller(0.5), random=0.5)),
    "car, rule": (car, car.pump),
    "car, expert": (car, car.expert),
    "car, rule, 10% random": (car, car.noisy(car.pump, random=0.1)),
    "car, half random": (car, car.noisy(car.pump, random=0.5)),
}
