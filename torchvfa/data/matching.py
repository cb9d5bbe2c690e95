"""Renumbering one log's state variables and actions to match another's, by their names and labels."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchvfa.data.spaces import Spaces

Columns = dict[str, Tensor]


def match_states(columns: Columns, own: Spaces, wanted: Spaces) -> tuple[Columns, Spaces]:
    """The columns of `Transitions` and their spaces, with the state variables ordered as in ``wanted``."""
    if not (own.state_names and wanted.state_names) or own.state_names == wanted.state_names:
        return columns, own
    if {*own.columns} != {*wanted.columns}:
        raise ValueError(f"Expected states with the columns {wanted.columns}, got {own.columns}.")
    places = _places("categories", own.state_names, wanted.state_names).to(columns["state"].device)
    states = {name: _scattered(columns[name], places, wanted.state_size) for name in ("state", "next_state")}
    spaces = replace(own, state_size=wanted.state_size, state_names=wanted.state_names, categories=wanted.categories)
    return columns | states, spaces


def match_actions(columns: Columns, own: Spaces, wanted: Spaces) -> tuple[Columns, Spaces]:
    """The columns of `Transitions` and their spaces, with the actions numbered as in ``wanted``."""
    if own.state_names and own.action_space != wanted.action_space and own.actions.is_box and wanted.actions.is_box:
        # A table's Box is only the range of its own actions.
        actions = wanted.actions.encode(columns["action_vector"])
        return columns | actions, replace(own, n_actions=wanted.n_actions, action_space=wanted.action_space)
    if not (own.action_labels and wanted.action_labels) or own.action_labels == wanted.action_labels:
        return columns, own
    places = _places("actions", own.action_labels, wanted.action_labels).to(columns["action"].device)
    width = len(wanted.action_labels)
    masks = {name: _scattered(mask, places, width) for name, mask in columns.items() if name.endswith("mask")}
    spaces = replace(own, n_actions=width, action_labels=wanted.action_labels)
    return columns | masks | {"action": places[columns["action"]]}, spaces


def _places(kind: str, names: list[Any], known: list[Any]) -> Tensor:
    if new := [name for name in names if name not in known]:
        raise ValueError(f"These data have the {kind} {new}, which are not among those known: {known}.")
    return torch.tensor([known.index(name) for name in names])


def _scattered(columns: Tensor, places: Tensor, width: int) -> Tensor:
    return columns.new_zeros(len(columns), width).index_copy_(1, places, columns)
