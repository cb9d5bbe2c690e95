"""Tracing a function of one state into a graph that takes any batch size and holds only the tensors it reads."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.proxy_tensor import make_fx

_SIZES = 3, 5  # of the two recorded batches. A batch of 1 would broadcast, and so take other paths


def trace(function: Callable[..., tuple[Tensor, ...]], examples: dict[str, Tensor]) -> ExportedProgram:
    """The batched program of ``function``, given an example of each of its inputs without a batch axis.

    It runs on real tensors, so that a method may consult its caches and branch on what it has learned. It runs under
    ``vmap``, which raises if it branches on an input, so that no such branch is ever frozen into the graph.
    """
    batched = torch.vmap(function)
    batches = [tuple(torch.stack([example] * size) for example in examples.values()) for size in _SIZES]
    batched(*batches[0])  # fills the caches
    record = make_fx(lambda *inputs: batched(*inputs), _error_on_data_dependent_ops=False)
    module = _Generalizer(record(*batches[0]), batches[0]).merged_with(record(*batches[1]), list(examples))
    return torch.export.export(module, batches[0], dynamic_shapes=[{0: Dim("batch")}] * len(examples))


class _Generalizer:
    """Makes one graph for any batch size out of traces at two batch sizes.

    An integer that differs between the traces must be a multiple of the batch size. An operation that depends on
    neither the batch size nor an input is folded into a constant, which is kept only if a later operation reads it.
    """

    def __init__(self, recording: fx.GraphModule, inputs: tuple[Tensor, ...]) -> None:
        interpreter = fx.Interpreter(recording, garbage_collect_values=False)
        interpreter.run(*inputs)
        self._nodes, self._results = recording.graph.nodes, interpreter.env
        self._graph, self._root = fx.Graph(), torch.nn.Module()
        self._live: dict[fx.Node, fx.Node] = {}
        self._constants: dict[fx.Node, fx.Node] = {}

    def merged_with(self, other: fx.GraphModule, names: list[str]) -> fx.GraphModule:
        """The graph, with ``names`` for its inputs."""
        self._live = dict(zip(self._nodes, map(self._graph.placeholder, names), strict=False))
        self._batch = self._graph.call_function(torch.ops.aten.sym_size.int, (next(iter(self._live.values())), 0))
        if [node.op for node in self._nodes] != [node.op for node in other.graph.nodes]:
            raise RuntimeError("it takes the states one at a time")
        for node, twin in list(zip(self._nodes, other.graph.nodes, strict=True))[len(names) :]:
            reads_input = node.op == "output" or any(source in self._live for source in node.all_input_nodes)
            if reads_input or _without_nodes(node.args) != _without_nodes(twin.args):
                args, kwargs = self._argument(node.args, twin.args), fx.map_arg(node.kwargs, self._value)
                self._live[node] = self._graph.create_node(node.op, node.target, args, kwargs)
        return fx.GraphModule(self._root, self._graph)

    def _argument(self, mine: Any, theirs: Any) -> Any:
        if isinstance(mine, list | tuple):
            return (tuple if isinstance(mine, tuple) else list)(map(self._argument, mine, theirs))
        if isinstance(mine, fx.Node):
            return self._value(mine)
        if not isinstance(mine, int) or mine == theirs:
            return mine
        if mine % _SIZES[0] or mine * _SIZES[1] != theirs * _SIZES[0]:
            raise RuntimeError("a size depends on the number of states, and is no multiple of it")
        return self._graph.call_function(operator.mul, (self._batch, mine // _SIZES[0]))

    def _value(self, node: fx.Node) -> fx.Node:
        if node not in self._live and node not in self._constants:
            name = f"constant_{len(self._constants)}"
            self._root.register_buffer(name, self._results[node].detach().clone())  # a view would ship all of its base
            self._constants[node] = self._graph.get_attr(name)
        return self._live.get(node) or self._constants[node]


def _without_nodes(arguments: Any) -> str:
    return repr(fx.map_arg(arguments, lambda _: None))
