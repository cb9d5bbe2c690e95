"""Turning a table's rows into transitions: sorting them, and pairing each with the next row of its episode."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from torchvfa.data.cells import Column

_REGULAR = 0.95  # if this fraction of time steps are equal, one that is twice as long means that a row is missing


class Steps:
    """The transitions in a table, and an account of the rows that were left out.

    Args:
        state, action, reward: ``(rows, d)``, ``(rows, m)`` and ``(rows,)``, with NaN for a missing cell.
        filled: The rows that are not empty.
        place: A function from a row's index to its location for a message, such as a line number.
        episode, time, terminated, truncated: Those columns, if the table has them.

    Attributes:
        rows: The row that each transition starts from.
        columns: The arguments of `Transitions`, except for the actions.
    """

    def __init__(
        self,
        state: np.ndarray,
        action: np.ndarray,
        reward: np.ndarray,
        filled: np.ndarray,
        place: Callable[[int], str],
        *,
        episode: Column | None,
        time: Column | None,
        terminated: Column | None,
        truncated: Column | None,
    ) -> None:
        self._place, self._left_out = place, {"empty": np.flatnonzero(~filled)}
        ids = (
            np.zeros(len(filled)) if episode is None else _complete(episode, filled, "each row needs its episode").ids()
        )
        clock = None if time is None else _complete(time, filled, "each row needs its time").times()
        ends, cuts = (_flags(column, filled) for column in (terminated, truncated))
        order = np.lexsort([ids] if clock is None else [clock, ids])
        order = order[filled[order]]
        if time is not None and clock is not None:
            order = self._without_repeats(order, time, [ids, clock], [state, action, reward, ends, cuts])
        last = ends[order] | cuts[order] | np.append(np.diff(ids[order]) != 0, True)
        gap = np.zeros_like(last) if clock is None else _gaps(clock[order], last)
        observed = ~np.isnan(state).any(1)[order]
        acted = ~(np.isnan(action).any(1) | np.isnan(reward))[order]
        # A terminal row with no step of its own holds the state in which the step before it ended.
        arrival = ends[order] & ~acted & ~np.roll(last | gap, 1)
        if terminated is not None and (paid := order[arrival & (np.nan_to_num(reward[order]) != 0)]).size:
            raise terminated.error(paid[0], "this row has a reward but no action. Put a reward beside its action")
        final = ends[order] | np.roll(arrival, -1)
        followed = ~(last | gap) & np.roll(observed, -1)
        made = observed & acted & (final | followed)
        closing = last & ~made & (arrival | ~final)
        self._left_out |= {
            "last of an episode, so only a successor": order[closing],
            "with a missing cell": order[~closing & ~(observed & acted)],
            "before a missing state or a gap in time": order[~last & ~made & observed & acted],
        }
        self.rows, self._size = order[made], len(filled)
        self.columns: dict[str, Any] = {
            "state": state[self.rows],
            "next_state": state[np.where(followed, np.roll(order, -1), order)[made]],
            "reward": reward[self.rows],
            "terminated": final[made],
            "truncated": (~final & ~np.roll(made, -1))[made],
            "episode": (np.cumsum(last) - last)[made],
        }
        self._check_losses()

    def account(self) -> str:
        """How many transitions were made, and how many rows were left out and why."""
        reasons = [f"{len(rows):,} {reason}" for reason, rows in self._left_out.items() if len(rows)]
        left_out = f" Left out: {'; '.join(reasons)}." if reasons else ""
        return f"{len(self.rows):,} transitions from {self._size:,} rows.{left_out}"

    def _without_repeats(
        self, order: np.ndarray, time: Column, keys: list[np.ndarray], contents: list[np.ndarray]
    ) -> np.ndarray:
        """``order`` without duplicate rows. Two different rows of one episode with the same time are an error."""
        tied = np.flatnonzero(np.logical_and.reduce([np.diff(key[order]) == 0 for key in keys])) + 1
        earlier, later = (np.column_stack([part[order[rows]] for part in contents]) for rows in (tied - 1, tied))
        if (differ := tied[((earlier != later) & ~(np.isnan(earlier) & np.isnan(later))).any(1)]).size:
            other = self._place(int(order[differ[0] - 1]))
            cause = f"so does {other}, and their order is unknown. If they are of two episodes, name the episode column"
            raise time.error(order[differ[0]], cause)
        self._left_out["repeated"] = order[tied]
        return np.delete(order, tied)

    def _check_losses(self) -> None:
        missing = self._left_out["with a missing cell"]
        account = self.account() + (
            f" The first missing cell is in {self._place(int(missing.min()))}." if missing.size else ""
        )
        if len(self.rows) <= len(missing):
            raise ValueError(f"Too few rows are complete and followed by another of their episode: {account}")
        if missing.size:
            warnings.warn(account, stacklevel=6)


def _complete(column: Column, filled: np.ndarray, need: str) -> Column:
    if (blank := column.blank & filled).any():
        raise column.error(int(blank.argmax()), need)
    return column


def _flags(column: Column | None, filled: np.ndarray) -> np.ndarray:
    if column is None:
        return np.zeros_like(filled)
    values = column.flags()
    if (unknown := np.isnan(values) & filled).any():
        raise column.error(int(unknown.argmax()), "it must be true or false")
    return values == 1


def _gaps(clock: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Flags for the rows after which one is missing, if the rows come at regular times."""
    steps = np.diff(clock, append=clock[-1:])
    if last.all():
        return ~last
    usual = np.median(steps[~last])
    regular = np.isclose(steps[~last], usual, rtol=0.1, atol=0).mean() >= _REGULAR
    return ~last & (steps > 1.75 * usual) & regular
