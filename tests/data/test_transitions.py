import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces as gym
from torch.testing import assert_close

from torchvfa import Transitions
from torchvfa.data import Batches, Spaces, action_probabilities, importance_ratios
from torchvfa.data.splits import hold_out


def walk(n=6, **columns):
    steps = torch.arange(float(n))
    return Transitions(**{"state": steps, "next_state": steps + 1, "reward": steps, "terminated": 0 * steps} | columns)


def test_frames_lists_and_columns_are_read_alike():
    frame = pd.DataFrame({"x": [0, 1], "r": [0, 1], "end": [False, False]}, index=[9, 4])
    data = Transitions(state=frame[["x"]], next_state=[1, 2], reward=frame[["r"]], terminated=frame["end"])
    assert_close(data.columns(), walk(2).columns(), check_dtype=False)


def test_trajectories_stop_at_flags_gaps_and_new_episodes():
    data = walk(
        next_state=[1, 2, 9, 4, 5, 6],
        terminated=[1, 0, 0, 0, 0, 0],
        truncated=[1, 1, 0, 0, 0, 0],
        episode=[0] * 4 + [1] * 2,
    )
    assert data.continues.tolist() == [False, False, False, False, True, False]
    assert data.discount(0.5).tolist() == [0] + [0.5] * 5


@pytest.mark.parametrize("rows", [2, -4, [2], slice(2, 3), np.array([2]), torch.arange(6) == 2])
def test_any_index_gives_a_batch(rows):
    assert walk()[rows].state.tolist() == [[2]]


def test_hold_outs_take_whole_episodes_and_never_all_or_nothing():
    generator = torch.Generator().manual_seed(0)
    held = hold_out(walk(40, episode=torch.arange(40) // 4 * 7), 0.3, generator).view(10, 4)
    assert held.all(1).sum() == held.any(1).sum() == 3
    assert [int(hold_out(walk(2), share, generator).sum()) for share in (0.01, 1)] == [1, 1]


def test_joining_separates_episodes_and_keeps_shared_columns():
    data = Transitions.cat([walk(2, episode=[5, 5], action=[0, 1]), walk(2, episode=[5, 8])])
    assert data.episode.tolist() == [0, 0, 1, 2]
    assert data.action is None


@pytest.mark.parametrize(
    ("name", "column"),
    [("reward", [1, 2]), ("terminated", [2] * 6), ("action", [0.5] * 6), ("action_probability", [0] * 6)],
)
def test_a_bad_column_is_named(name, column):
    with pytest.raises(ValueError, match=f"^{name} must"):
        walk(**{name: column})


def test_batches_must_be_readable_twice_and_not_empty():
    with pytest.raises(TypeError, match="re-iterable"):
        Batches(iter([walk()]))
    with pytest.raises(ValueError, match="at least one row"):
        Batches([walk()[:0]]).whole()
    assert len(Batches([walk(), walk()[:0], walk(2)]).whole()) == 8


@pytest.mark.parametrize(
    "space",
    [
        gym.Box(-np.inf, 3, (2, 2)),
        gym.Discrete(3, start=-1),
        gym.MultiDiscrete([2, 3], start=[1, -1]),
        gym.Dict([("z", gym.MultiBinary([2, 2])), ("a", gym.Tuple([gym.Discrete(2), gym.Box(0, 1, ())]))]),
    ],
)
def test_a_stored_record_flattens_as_gymnasium_does(space):
    original = Spaces.from_gymnasium(space, gym.Discrete(2))
    record = Spaces(**json.loads(json.dumps(original.as_dict())))
    space.seed(0)
    observation = space.sample()
    assert record == original
    assert record.encode(observation).tolist() == gym.flatten(space, observation).tolist()
    assert record.bounds[1].tolist() == gym.flatten_space(space).high.tolist()


def test_box_actions_become_a_grid_and_mismatches_are_refused():
    record = Spaces.from_gymnasium(gym.Discrete(2), gym.Box(np.float32([0, 5]), np.float32([1, 7])), grid_points=2)
    assert [record.decode(index).tolist() for index in range(4)] == [[0, 5], [0, 7], [1, 5], [1, 7]]
    assert Spaces(2, 3).merge(record) == record
    with pytest.raises(ValueError, match="4 actions, got 5"):
        record.merge(Spaces(2, 5))
    with pytest.raises(ValueError, match="too large"):
        Spaces.from_gymnasium(gym.Discrete(2), gym.Box(-1, 1, (17,)), grid_points=2)


def test_policies_give_probabilities_and_ratios():
    data = walk(2, action=[0, 1], action_probability=[0.5, 0.25])
    assert action_probabilities(lambda state: state > 0, data.state, 2).tolist() == [[1, 0], [0, 1]]
    assert importance_ratios(lambda state: [[0.25, 0.75]] * 2, data).tolist() == [0.5, 3]
    with pytest.raises(ValueError, match="sum to 1"):
        action_probabilities(lambda state: [[1, 1]] * 2, data.state, 2)
    with pytest.raises(ValueError, match="action_probability"):
        importance_ratios(lambda state: [0] * 6, walk())


def test_a_stream_that_cannot_be_held_is_refused_before_its_end(monkeypatch):
    class Endless:
        def __iter__(self):
            zeros = torch.zeros(1000)
            while True:
                yield Transitions(state=zeros, reward=zeros, next_state=zeros, terminated=zeros)

    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=1e6))
    with pytest.raises(MemoryError, match="first 9,000 rows.*streams"):
        Batches(Endless()).whole()


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_replaced_rewards_are_float64_like_the_originals(dtype):
    data = Transitions(state=[0, 1], reward=[0, 0], next_state=[1, 2], terminated=[0, 1])
    assert_close(data.with_reward(torch.tensor([3, 4], dtype=dtype)).reward, torch.tensor([3.0, 4.0]).double())
