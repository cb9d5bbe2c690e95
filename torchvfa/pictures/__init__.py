"""Pictures of any value function over the visited states. This package does not need Lightning or a `Method`."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from torchvfa.pictures.subject import Subject

__all__ = ["HEADLINES", "Subject", "draw", "write"]

# TensorBoard sorts its cards by name. So these keys are logged a second time, under names that come first.
HEADLINES = {
    "policy/greedy_return": "1_learning/greedy_return",
    "policy/return": "1_learning/return",
    "value/bellman_error": "1_learning/td_error",
    "value/function": "2_learned/1_value",
    "policy/greedy_action": "2_learned/2_policy",
    "value/importance": "2_learned/3_importance",
    "value/visits": "3_trust/1_visits",
    "basis/units": "3_trust/2_units",
    "value/variance": "3_trust/3_variance",
}


def draw(subject: Subject, axes: tuple[int, int] | None = None) -> dict[str, np.ndarray]:
    """Each picture's ``(height, width, 3)`` pixels, by log key.

    ``axes`` are the indices of the two variables to show. By default, the two most important.
    """
    from torchvfa.pictures.plots import render  # matplotlib takes half a second to import

    images = render(subject, axes)
    for key, headline in HEADLINES.items():
        images |= {headline + name.removeprefix(key): image for name, image in images.items() if name.startswith(key)}
    return images


def write(images: dict[str, np.ndarray], writers: Iterable[Any], step: int) -> None:
    """Write the images from `draw` to each TensorBoard ``SummaryWriter``. An image with two keys is encoded once."""
    from torch.utils.tensorboard import summary

    distinct = {id(image): image for image in images.values()}
    encoded = {place: summary.image("", image, dataformats="HWC") for place, image in distinct.items()}
    for writer, (key, image) in itertools.product(writers, images.items()):
        encoded[id(image)].value[0].tag = key
        writer._get_file_writer().add_summary(encoded[id(image)], step)  # noqa: SLF001  (which reopens a closed one)
