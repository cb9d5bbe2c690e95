"""Reading a run's config, from a YAML file or from a checkpoint."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jsonargparse
import yaml
from lightning.pytorch.cli import LightningArgumentParser
from torch import Tensor

from torchvfa.serialization import build, registered

PARSER_MODE = "torchvfa"
_PLAIN = (bool, int, float, type(None))
_SCIENTIFIC = re.compile(r"[-+]?\d+(\.\d*)?[eE]\+?\d{1,2}")
_PARSER_NOISE = "Does not validate|Subtypes:|Errors:|Given value|Expected a <class 'NoneType'>|Problem with given class"
_NO_CLASS = "class_path='typing.Any'|'NoneType' is not iterable"


def load_yaml(text: str) -> Any:
    """jsonargparse's reading of YAML, except that a repeated key is an error and 5e3 is a whole number."""
    nodes: list[Any] = [yaml.compose(text, yaml.SafeLoader)]
    seen, numbers = set(), []
    while nodes:
        node = nodes.pop()
        if id(node) in seen:  # an alias
            continue
        seen.add(id(node))
        if isinstance(node, yaml.MappingNode):
            _check_keys([key for key, _ in node.value])
            nodes += [value for _, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            nodes += node.value
        elif node and not node.style and _SCIENTIFIC.fullmatch(node.value) and float(node.value).is_integer():
            numbers.append((node.end_mark.index, node.value))
    for end, number in sorted(numbers, reverse=True):
        text = f"{text[: end - len(number)]}{float(number):.0f}{text[end:]}"
    return jsonargparse.get_loader("yaml")(text)


jsonargparse.set_loader(PARSER_MODE, load_yaml, exceptions=(yaml.YAMLError,))


def _check_keys(keys: list[yaml.Node]) -> None:
    lines: dict[str, int] = {}
    for key in keys:
        name, line = str(key.value), key.start_mark.line + 1
        if name in lines:
            raise yaml.YAMLError(f"the key {name} is repeated, on lines {lines[name]} and {line}.")
        lines[name] = line


def read_config(path: Path) -> dict[str, Any]:
    """The contents of a config file. It is read as UTF-8, whatever the system's encoding."""
    try:
        config = load_yaml(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"config must be saved as UTF-8, and {path} is not: {error}.") from None
    except yaml.YAMLError as error:
        raise ValueError(f"config must be valid YAML, and {path} is not: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"config must set some options, got {path}, which {'has no keys' if config else 'is empty'}.")
    return config


class ConfigParser(LightningArgumentParser):
    """Lightning's parser, reading config files with `read_config`."""

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        file = Path(path).absolute()
        text = yaml.safe_dump(read_config(file), sort_keys=False)
        with contextlib.chdir(file.parent):  # paths in a config are relative to its folder
            return self.parse_string(text, str(file), *args, **kwargs)


def inline(config: dict[str, Any], flag: str = "config") -> str:
    """A mapping as one command-line argument, in YAML's flow style."""
    return f"--{flag}={yaml.safe_dump(config, default_flow_style=True, sort_keys=False)}"


def with_nested_nulls(arguments: Sequence[str]) -> list[str]:
    """Rewrite each ``--model.a.b=null`` as a mapping, because jsonargparse would pass it on as the text "None"."""
    resolved: list[str] = []
    for argument in arguments:
        if argument == "null" and resolved and re.fullmatch(r"--model\.[\w.]+", resolved[-1]):
            argument = f"{resolved.pop()}=null"
        if match := re.fullmatch(r"--model\.([\w.]+)=null", argument):
            value: Any = None
            for key in reversed(match[1].replace("init_args.", "").split(".")):
                value = {"init_args": {key: value}}
            argument = inline(value, "model")
        resolved.append(argument)
    return resolved


def gist(message: str) -> str:
    """Reduce jsonargparse's error, which lists every type that it tried, to the option and the cause."""
    keys = re.findall(r'Parser key "([^"]+)"', message)
    lines = (re.sub(r'Parser key "[^"]+":', "", line).strip(" -") for line in message.splitlines())
    causes = [line for line in lines if line and not re.match(_PARSER_NOISE, line)]
    if keys and re.search(_NO_CLASS, message):
        return f"{'.'.join(keys)} needs a class_path, the full name of its class."
    given = re.search(r"Given value: (?!Namespace|NestedArg|\{)(.*)", message)
    return (f"{'.'.join(keys)}: " if keys else "") + " ".join(causes) + (f", got {given[1]}." if given else "")


def saved_config(saved: dict[str, Any]) -> dict[str, Any]:
    """The config of the run that wrote a checkpoint's header. It names only this library's classes."""
    if "loop" not in saved:
        raise ValueError("ckpt_path must be a checkpoint of a run, got a method that torchvfa.save wrote.")
    arguments = {key: value for key, value in saved["loop"]["arguments"].items() if isinstance(value, _PLAIN)}
    for key, tree in (("method", saved["method"]), ("exploration", saved["loop"]["arguments"]["exploration"])):
        try:
            build(tree)  # checks every argument, so that the parser never takes a string for something to import
        except ValueError as error:
            raise ValueError(f"Pass the run's --config to resume it. {str(error).partition('. ')[0]}.") from None
        arguments[key] = tree
    return {
        "model": _as_config({"class": saved["loop"].get("class"), "arguments": arguments}),
        "seed": int(saved["seed"]),
        "trainer": {"max_steps": int(saved["max_steps"])},
    }


def _as_config(tree: Any) -> Any:
    if isinstance(tree, list):
        return [_as_config(item) for item in tree]
    if not isinstance(tree, dict):
        return tree.tolist() if isinstance(tree, Tensor) else tree
    cls = registered(tree)
    arguments = {key: _as_config(value) for key, value in tree["arguments"].items()}
    return {"class_path": f"{cls.__module__}.{cls.__qualname__}", "init_args": arguments}
