"""Products of a large matrix with a few vectors, in the shapes that torch's CPU kernels are fast at."""

import torch
from torch import Tensor
from torch.nn.functional import pad

LARGE = 2_000_000  # the entries of a matrix from which its product is worth reshaping
_GROUP = 4


def thin_product(rows: Tensor, matrix: Tensor) -> Tensor:
    """``(m, n)`` rows times an ``(n, k)`` matrix. For a small m, the transposed product is several times slower.

    A CPU takes the rows in groups, reads the whole matrix again for each row left over, and gives a lone row to one
    thread. So this fills the last group with zeros, and shares a lone row among the threads.
    """
    if matrix.numel() < LARGE or not matrix.is_cpu:
        return rows @ matrix
    (m, n), threads = rows.shape, torch.get_num_threads()
    if m == 1 and 1 < threads <= n:
        end = n - n % threads
        parts = rows[0, :end].unflatten(0, (threads, 1, -1)).bmm(matrix[:end].unflatten(0, (threads, -1)))
        return parts.sum(0).addmm_(rows[:, end:], matrix[end:])
    if m > 2 and m % _GROUP:
        return (pad(rows, (0, 0, 0, -m % _GROUP)) @ matrix)[:m]
    return rows @ matrix
