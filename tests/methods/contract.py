"""What every method must do. A method's test file subclasses `MethodContract` and writes `make`."""

import copy
import functools
import pickle
import random
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.methods.truth.contract import ENTRIES, TruthContract
from torchvfa import SolverError, Transitions, collect, load, save
from torchvfa.methods import DivergenceError
from torchvfa.nn import RBF


@functools.cache
def swing_up(steps=240, seed=0):
    return collect("torchvfa/SwingUp-v0", steps=steps, seed=seed)


def swing_up_features():
    centers = torch.cartesian_prod(torch.linspace(-3, 3, 4), torch.linspace(-8, 8, 4)).double()
    return RBF(centers, [[2.0, 5.0]])


def changed(data, **columns):
    return Transitions(**data.columns() | columns)


AWKWARD = {
    "one row": lambda data: data[:1],
    "one repeated row": lambda data: data[[0] * 20],
    "a constant column": lambda data: changed(
        data, state=data.state * torch.tensor([1, 0]), next_state=data.next_state * torch.tensor([1, 0])
    ),
    "duplicate columns": lambda data: changed(data, state=data.state[:, [0, 0]], next_state=data.next_state[:, [0, 0]]),
    "all terminal": lambda data: changed(data, terminated=torch.ones(len(data))),
    "no reward": lambda data: changed(data, reward=0 * data.reward),
    "an action never taken": lambda data: data[data.action != 1],
    "rewards of 1e9": lambda data: changed(data, reward=1e9 * data.reward),
    "states near 1e6": lambda data: changed(data, state=data.state + 1e6, next_state=data.next_state + 1e6),
    "float32 states": lambda data: changed(data, state=data.state.float(), next_state=data.next_state.float()),
}


class MethodContract(TruthContract):
    """The data are random play on the swing-up task: two coordinates, three actions."""

    # The reason for each kind of AWKWARD data, or "few transitions", on which a named error passes.
    awkward_failures: ClassVar = {}

    def make(self, **options):
        """A fresh method with ``gamma=0.9`` and its defaults, except where ``options`` say otherwise."""
        raise NotImplementedError

    def fitted(self):
        method = self.make()
        method.fit(swing_up())
        return method

    def test_the_method_is_in_the_truth_suite(self):
        assert type(self.make()) in ENTRIES, "Set `truth = Truth(...)` in one of the method's test classes."

    def test_fit_reports_finite_scalars(self):
        diagnostics = self.make().fit(swing_up())
        assert "value/bellman_error" in diagnostics
        assert all(isinstance(value, int | float) and np.isfinite(value) for value in diagnostics.values())

    def test_values_take_any_batch_shape_and_array_type(self):
        method, state = self.fitted(), swing_up().state[:6]
        values = method(state)
        outputs = (3,) if method.n_actions else ()
        assert values.shape == (6, *outputs)
        assert values.dtype == torch.float64
        assert not values.requires_grad
        assert values.abs().max() > 0
        assert_close(method(state.view(2, 3, 2)), values.view(2, 3, *outputs))
        assert_close(method(state[0].tolist()), values[0])
        assert_close(method(state.numpy()), values)
        assert method(state[:0]).shape == (0, *outputs)

    def test_act_agrees_with_the_policy(self):
        method, state = self.fitted(), swing_up().state[:20]
        if method.can_act:
            assert [method.act(row) for row in state.numpy()] == method.policy(state).tolist()
        else:
            with pytest.raises(ValueError, match="model="):
                method.act(state[0].numpy())

    def test_the_same_data_give_the_same_values_whatever_the_global_seed(self):
        first, second = self.make(), self.make()
        first.fit(swing_up())
        torch.manual_seed(1)
        second.fit(swing_up())
        assert torch.equal(first(swing_up().state), second(swing_up().state))

    def test_fit_starts_afresh(self):
        used, fresh = self.make(), self.make()
        used.fit(swing_up(seed=1))
        # A Q evaluator would otherwise evaluate its present greedy policy.
        policy = (lambda state: state[:, 1] > 0) if used.n_actions and not used.controls else None
        used.fit(swing_up(), policy)
        fresh.fit(swing_up(), policy)
        assert_close(used(swing_up().state), fresh(swing_up().state))

    def test_fit_takes_a_list_of_batches(self):
        method, data = self.make(), swing_up()
        method.fit([data[:120], data[120:]])
        assert 0 < method(data.state).abs().max() < np.inf

    def test_fit_leaves_the_data_alone(self):
        data = copy.deepcopy(swing_up())
        self.make().fit(data)
        assert_close(data.columns(), collect("torchvfa/SwingUp-v0", steps=240, seed=0).columns(), rtol=0, atol=0)

    def test_rescaled_rewards_rescale_the_values(self):
        data, scaled = swing_up(), self.make()
        scaled.fit(changed(data, reward=data.reward * 2**20, spaces=data.spaces))
        assert_close(scaled(data.state) / 2**20, self.fitted()(data.state), rtol=1e-5, atol=1e-5)

    def test_copies_and_files_give_the_same_values(self, tmp_path):
        method, state = self.fitted(), swing_up().state
        save(method, tmp_path / "method.pt")
        copies = [load(tmp_path / "method.pt"), load(tmp_path / "method.pt", into=self.make())]
        for other in [*copies, copy.deepcopy(method), pickle.loads(pickle.dumps(method))]:
            assert type(other) is type(method)
            assert other.spaces == method.spaces
            assert torch.equal(other(state), method(state))

    def test_it_learns_and_acts_on_another_device(self, device):
        method, data = self.make().to(device), swing_up()[:60]
        method.fit(data)
        values = method(data.state.to(device))
        assert values.device.type == device.type
        assert_close(method(data.state), values.cpu())
        if method.can_act:
            assert method.act(data.state[0].numpy()) == method.policy(data.state[:1]).item()
        assert_close(method.cpu()(data.state), values.cpu())
        method = self.make()
        method.fit(data)
        assert_close(method(data.state), values.cpu(), rtol=0, atol=0.05 * values.abs().max().item())

    def test_other_spaces_are_refused_and_nothing_changes(self):
        method, data = self.fitted(), swing_up(seed=1)
        before = method(data.state)
        narrow = changed(data, state=data.state[:, :1], next_state=data.next_state[:, :1])
        with pytest.raises(ValueError, match="2 variables, got 1"):
            method.fit([data, narrow])
        assert torch.equal(method(data.state), before)

    def test_bad_arguments_are_named(self):
        with pytest.raises(ValueError, match="gamma.*1.5"):
            self.make(gamma=1.5)
        with pytest.raises(ValueError, match="at least one row"):
            self.make().fit([])
        with pytest.raises(ValueError, match="state.*NaN"):
            self.fitted()([0.0, np.nan])

    @pytest.mark.parametrize("kind", AWKWARD)
    def test_awkward_data_give_finite_values_or_a_named_cause(self, kind):
        self.check_awkward(AWKWARD[kind](swing_up()), [kind])

    def test_so_do_mixtures_of_them(self):
        draws = random.Random(f"{type(self).__module__}.{type(self).__name__}")
        for _ in range(4):
            data = swing_up()[: draws.choice([3, 7, 41, 90])]
            for kind in (kinds := draws.sample(sorted(AWKWARD), 3)):
                data = AWKWARD[kind](data) if (data.action != 1).any() else data
            self.check_awkward(data, [*kinds, "few transitions"])

    def test_data_that_went_bad_are_named_and_change_nothing(self):
        draws, method = random.Random(type(self).__name__), self.fitted()
        before = method(swing_up().state)
        for column in ("state", "reward", "next_state"):
            data = copy.deepcopy(swing_up())
            getattr(data, column)[draws.randrange(len(data))] = draws.choice([np.nan, np.inf, -np.inf])
            with pytest.raises(ValueError, match=f"^{column} must hold finite"):
                method.fit([swing_up(), data])
        assert torch.equal(method(swing_up().state), before)

    def check_awkward(self, data, kinds):
        method = self.make()
        try:
            method.fit(data)
        except (SolverError, DivergenceError):
            if not any(self.awkward_failures.get(kind) for kind in kinds):
                raise
            assert method.spaces is None
            return
        values = method(data.state)
        assert values.isfinite().all()
        tie_break = 1e-30  # puts an untried action below a value of zero
        assert values.abs().max() <= 100 * data.reward.abs().max() / (1 - method.gamma) + tie_break
