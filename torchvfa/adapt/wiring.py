"""Finding which layers of a user's network feed which, by running it with hooks."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torchvfa.inputs import as_tensor
from torchvfa.nn.rbf import RBF

Target = nn.Module | Mapping[str, Tensor]


def target_tensors(target: Target | None, network: nn.Module, part: str) -> Mapping[str, Tensor]:
    """A target's own tensors by name, if it has all that the submodule ``part`` of ``network`` has, in equal shapes."""
    if target is None:
        return {}
    tensors = dict(target.items()) if isinstance(target, Mapping) else unwrap("target", target).state_dict()
    for name, own in network.get_submodule(part).state_dict(prefix=join(part, "")).items():
        if isinstance(own, Tensor) and (name not in tensors or tensors[name].shape != own.shape):
            raise ValueError(f"target must be a copy of network, but it has no {name!r} of shape {tuple(own.shape)}.")
    return tensors


def join(module: str, tensor: str) -> str:
    """The ``state_dict`` key of a module's tensor."""
    return f"{module}.{tensor}" if module else tensor


def unwrap(name: str, network: nn.Module) -> nn.Module:
    """The module inside any ``DistributedDataParallel`` and ``torch.compile`` wrappers."""
    if not isinstance(network, nn.Module):
        raise TypeError(f"{name} must be an nn.Module, got {type(network).__name__}.")
    inner = network.module if isinstance(network, DistributedDataParallel) else getattr(network, "_orig_mod", network)
    return network if inner is network else unwrap(name, inner)


def module_input(network: nn.Module, module: nn.Module, inputs: Any) -> Tensor:
    """What ``module`` receives when ``network`` is called on ``inputs``."""
    seen: list[Tensor] = []
    with module.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])):
        run(network, inputs)
    if not seen:
        raise ValueError(f"network must call its {type(module).__name__} in forward, and it does not.")
    return seen[0]


def find_heads(network: nn.Module, layer: nn.Module, inputs: Any) -> dict[str, int]:
    """The names of the linear layers that read ``layer``'s output unchanged, each with its first column for it."""
    markers: list[Tensor] = []

    def mark(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        marker = torch.randint(1, 257, output.shape[-1:], generator=generator, device=generator.device) / 256
        markers.append(marker.to(output))
        return markers[0].expand_as(output).clone()

    with layer.register_forward_hook(mark):
        calls = _linear_calls(network, inputs)[0]
    heads = {}
    for name, (received, _) in calls.items() if markers else ():
        size, row = len(markers[0]), received.reshape(-1, received.shape[-1])[0]
        if len(row) >= size and (starts := (row.unfold(0, size, 1) == markers[0]).all(1).nonzero()).numel():
            heads[_checked(network, name)] = int(starts[0])
    return heads


def find_indirect_heads(network: nn.Module, layer: RBF, inputs: Any) -> dict[str, int]:
    """As `find_heads`, for those that read it through a norm, an activation or anything else that keeps its order.

    It activates the first unit alone, and then the last. A linear layer is a head if the two columns of its input that
    respond most are as far apart as those units. The outputs of all linear layers are held fixed meanwhile, so that
    later layers do not respond.
    """
    held: dict[nn.Module, list[Tensor]] = {}

    def received(unit: int | None) -> dict[str, Tensor]:
        waiting = {linear: list(outputs) for linear, outputs in held.items()}

        def hold(linear: nn.Module, _: Any, output: Tensor) -> Tensor:
            if waiting.get(linear):
                return waiting[linear].pop(0).clone()
            held.setdefault(linear, []).append(output.clone())
            return output

        def light(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            output = torch.zeros_like(output)
            return output if unit is None else output.index_fill_(-1, torch.tensor(unit, device=output.device), 1)

        with contextlib.ExitStack() as hooks:
            hooks.enter_context(layer.register_forward_hook(light))
            for linear in _linears(network):
                hooks.enter_context(linear.register_forward_hook(hold))
            calls = _linear_calls(network, inputs)[0]
        return {name: call[0].reshape(-1, call[0].shape[-1])[0] for name, call in calls.items()}

    size, direct, heads = layer.out_features, find_heads(network, layer, inputs), {}
    dark, *lit = received(None), received(0), received(size - 1)
    for name in sorted(dark.keys() - direct.keys()):
        first, last = ((each[name] - dark[name]).abs().max(0) for each in lit)
        if first.values > 0 and last.values > 0 and last.indices - first.indices == size - 1:
            heads[_checked(network, name)] = int(first.indices)
    return heads


def find_last_linear(network: nn.Module, inputs: Any) -> str:
    """The name of the linear layer whose output is the network's."""
    calls, output = _linear_calls(network, inputs)
    for name, (_, produced) in reversed(calls.items()):
        if isinstance(output, Tensor) and output.shape == produced.shape and output.allclose(produced, 0, 0, True):
            return _checked(network, name)
    raise ValueError("network's output must be that of its last nn.Linear, with nothing applied after it.")


def run(network: nn.Module, inputs: Any) -> Any:
    """Call ``network`` on one input or a tuple of them, without gradients or updates of batch statistics."""
    like = next(network.parameters(), torch.zeros(0))
    arguments = [
        item if isinstance(item, Tensor | dict) else as_tensor("inputs", item, dtype=like.dtype, device=like.device)
        for item in (inputs if isinstance(inputs, tuple) else (inputs,))
    ]
    with _evaluation_mode(network), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        return network(*arguments)


def _linears(network: nn.Module) -> dict[nn.Module, str]:
    return {part: name for name, part in network.named_modules() if isinstance(part, nn.Linear)}


def _linear_calls(network: nn.Module, inputs: Any) -> tuple[dict[str, tuple[Tensor, Tensor]], Any]:
    """Each linear layer's input and output in one call of the network, and the network's output."""
    names, calls = _linears(network), {}

    def record(linear: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        calls[names[linear]] = arguments[0], output.clone()

    with contextlib.ExitStack() as hooks:
        for linear in names:
            hooks.enter_context(linear.register_forward_hook(record))
        return calls, run(network, inputs)


def _checked(network: nn.Module, name: str) -> str:
    if not isinstance(network.get_submodule(name).weight, nn.Parameter):
        raise ValueError(f"The weight of {name!r} must be a plain parameter, got one that is computed from others.")
    return name


@contextlib.contextmanager
def _evaluation_mode(network: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in network.modules()}
    try:
        network.eval()
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
