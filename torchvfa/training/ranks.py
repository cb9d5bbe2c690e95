"""Ending a run of several processes."""

import gc

from torch import distributed


def leave_process_group() -> None:
    """Stop gloo's threads, which Lightning leaves running and which can abort the exit. Drop any DDP wrapper first."""
    gc.collect()  # a wrapper that outlives the group joins those threads while holding the GIL, which they wait for
    distributed.destroy_process_group()
