"""Limiting periodic work, such as pictures and checkpoints, to a fraction of a run's time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Pacer:
    """Schedules a repeated job to take at most ``share`` of the time, with starts at least ``pause`` seconds apart."""

    def __init__(self, share: float, pause: float) -> None:
        self.share, self.pause = share, pause
        self._next = time.monotonic() + pause

    @property
    def due(self) -> bool:
        """Whether the job may run now."""
        return time.monotonic() >= self._next

    @contextmanager
    def running(self) -> Iterator[None]:
        """Time one run of the job."""
        start = time.monotonic()
        yield
        self._next = start + max((time.monotonic() - start) / self.share, self.pause)
