"""ONNX and ``torch.export`` files."""

import copy
import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor
from torch.export import ExportedProgram

from torchvfa.data.files import atomic_write
from torchvfa.exporting.tiles import make_tiles_dense
from torchvfa.exporting.tracing import trace
from torchvfa.functional import greedy_actions, taken
from torchvfa.methods import Method
from torchvfa.methods.offline import CautiousMethod

METADATA = "torchvfa"


def export(method: Method, path: str | os.PathLike[str]) -> None:
    """Write a method's policy as an ``.onnx`` or a ``.pt2`` file, atomically. The file holds no replay buffer.

    Its input ``state`` is ``(batch, d)`` float32, and a method that learned with masks also takes ``action_mask``,
    ``(batch, n_actions)`` booleans. Its outputs are ``action``, which is ``(batch,)`` int64 indices or ``(batch, m)``
    continuous actions, and that action's ``value``. A method that cannot act has only ``value``. The names of the
    state variables and the label of each action are JSON, under ``torchvfa`` in the file's metadata.
    """
    if not isinstance(method, Method):
        raise TypeError(f"method must be a torchvfa method, got {type(method).__name__}.")
    path, spaces = Path(path).expanduser(), method.bound_spaces
    write = {".onnx": _write_onnx, ".pt2": _write_pt2}.get(path.suffix.lower())
    if write is None:
        raise ValueError(f"path must end in .onnx or .pt2, got {path}.")
    examples = {"state": torch.zeros(spaces.state_size, dtype=torch.float32, device="cpu")}
    if spaces.masked and method.can_act:
        examples["action_mask"] = torch.ones(spaces.n_actions or 1, dtype=torch.bool, device="cpu")
    make_tiles_dense(twin := copy.deepcopy(method).cpu())
    try:
        with _quietly(), torch.no_grad(), atomic_write(path) as file:
            program = trace(lambda *inputs: _decision(twin, *inputs), examples)
            write(program, file, _description(method))
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"This {type(method).__name__} cannot be exported: its values are not a fixed sequence of tensor "
            f"operations ({str(error).strip().splitlines()[0]}). Ship it with torchvfa.save instead."
        ) from error


def _decision(method: Any, state: Tensor, mask: Tensor | None = None) -> tuple[Tensor, ...]:
    """The action at one state, and its value."""
    state, mask = state[None].double(), None if mask is None else mask[None]
    if not method.can_act:
        return (method(state)[0].float(),)
    if hasattr(method, "decide") and method.bound_spaces.actions.is_box:
        return tuple(output[0].float() for output in method.decide(state))
    values = method.action_values(state)
    action = greedy_actions(method.scores(state, mask) if isinstance(method, CautiousMethod) else values, mask)
    return action[0], taken(values, action)[0].float()


def _description(method: Method) -> str:
    spaces = method.bound_spaces
    actions = [spaces.decode(index) for index in range(spaces.n_actions or 0)]
    return json.dumps({"state": spaces.state_names, "actions": actions}, default=lambda array: array.tolist())


def _write_pt2(program: ExportedProgram, file: BinaryIO, description: str) -> None:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names the paths of this computer
    torch.export.save(program, file, extra_files={METADATA: description})


def _write_onnx(program: ExportedProgram, file: BinaryIO, description: str) -> None:
    try:
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise ImportError(f"ONNX files need an extra ({error}): pip install 'torchvfa[onnx]'") from None
    names = ["action", "value"][-len(program.graph_signature.user_outputs) :]
    converted = torch.onnx.export(program.run_decompositions(_PORTABLE), output_names=names, verbose=False)
    assert converted is not None
    model = converted.model_proto
    for part in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output, *model.graph.initializer):
        del part.metadata_props[:]  # stack traces, which are larger than the weights
    del model.graph.value_info[:]
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = "batch"
    model.metadata_props.add(key=METADATA, value=description)
    file.write(model.SerializeToString())


def _asinh(x: Tensor) -> Tensor:
    return x.sign() * (x.abs() + (x * x + 1).sqrt()).log()


_PORTABLE: dict[Any, Any] = {torch.ops.aten.asinh.default: _asinh}  # ONNX Runtime lacks these in float64


@contextmanager
def _quietly() -> Iterator[None]:
    """torch's exporters warn about their own internals, and about packages that no method uses."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
