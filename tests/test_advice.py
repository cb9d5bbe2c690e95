"""Every call and argument that the docs or a message advise exists. test_docs.py runs the code blocks."""

import ast
import collections
import functools
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer, callbacks
from stable_baselines3 import DQN, PPO

import torchvfa

ROOT = Path(__file__).parents[1]
FOREIGN = [
    Trainer,
    Trainer.fit,
    torch.load,
    callbacks.EarlyStopping,
    callbacks.ModelCheckpoint,
    DQN,
    PPO,
    PPO.learn,
    gymnasium.make,
    np.unique,
]

CALL = re.compile(r"(?<![\w.])([A-Za-z_][\w.]*)\(((?:[^()]|\([^()]*\))*)\)")
KEYWORD = re.compile(r"(?<![\w.'\"/-])([a-z][a-z_0-9]+)=(?!=)")
MEMBER = re.compile(r"(?<![\w./])([A-Z]\w+)\.([a-z_]\w+)")
OPTION = re.compile(r"\b(?:[Pp]ass|[Ss]et|[Rr]aise|[Ll]ower|larger|smaller) ([a-z]+(?:_[a-z]+)+)\b")
CLASS = re.compile(r"\b(?:[Uu]se|such as) ((?:[A-Z]\w*[A-Z0-9]\w*(?:, | or )?)+)")


@functools.cache
def library():
    """Each name that the library defines, with the functions, classes and methods that bear it."""
    named = collections.defaultdict(list)
    for found in pkgutil.walk_packages(torchvfa.__path__, "torchvfa."):
        for name, value in vars(importlib.import_module(found.name)).items():
            if callable(value) and getattr(value, "__module__", None) == found.name:
                named[name].append(value)
                for member, _ in vars(value).items() if inspect.isclass(value) else ():
                    named[member] += filter(callable, [getattr(value, member, None)])
    return {name: values for name, values in named.items() if values}


def parameters(function):
    """The keywords that a call takes. ``**`` stands for any."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:
        return set()
    return {"**" if parameter.kind is parameter.VAR_KEYWORD else parameter.name for parameter in found}


@functools.cache
def keywords():
    config_keys = {"class_path", "init_args"}  # jsonargparse's
    return config_keys.union(*(parameters(value) for values in [FOREIGN, *library().values()] for value in values))


@functools.cache
def attributes(cls):
    """Those of the class, and those that its source gives an instance."""
    source = "".join(inspect.getsource(base) for base in cls.__mro__ if base.__module__.startswith("torchvfa"))
    return {*dir(cls), *re.findall(r"(?:self\.|^    )(\w+)", source, re.MULTILINE)}


def meanings(name):
    """The library's callables that a possibly dotted name may stand for."""
    *owners, last = name.split(".")
    if owners and (classes := list(filter(inspect.isclass, library().get(owners[-1], [])))):
        return [getattr(cls, last) for cls in classes if hasattr(cls, last)]
    return [] if owners and owners[0] in ("np", "torch", "gym", "pd", "Trainer") else library().get(last, [])


def unfounded(advice):
    """What a piece of code or a message names that does not exist."""
    missing = []
    for name, arguments in CALL.findall(advice):
        given = set(KEYWORD.findall(CALL.sub("", arguments)))
        if (known := list(map(parameters, meanings(name)))) and not any(
            "**" in some or given <= some for some in known
        ):
            missing.append(f"{name}({arguments})")
    for owner, member in MEMBER.findall(advice):
        classes = list(filter(inspect.isclass, library().get(owner, [])))
        missing += [f"{owner}.{member}"] * bool(classes and not any(member in attributes(cls) for cls in classes))
    loose = CALL.sub("", advice)
    missing += [word for word in KEYWORD.findall(loose) + OPTION.findall(loose) if word not in keywords()]
    advised = re.findall(r"[A-Z]\w+", " ".join(CLASS.findall(loose)))
    return missing + [name for name in advised if name not in library()]


def inline_code(page):
    spans = re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL))
    return [span for span in spans if not span.startswith(("torchvfa ", "python ", "pip ", "--"))]


def messages(module):
    """The sentences in a module's strings, but for its docstrings."""
    nodes = list(ast.walk(ast.parse(module.read_text(encoding="utf-8"))))
    docstrings = [node.value for node in nodes if isinstance(node, ast.Expr)]
    strings = [node for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    return [node.value for node in strings if node not in docstrings and node.value.count(" ") > 2]


@pytest.mark.parametrize(
    ("files", "read"), [("README.md", inline_code), ("docs/**/*.md", inline_code), ("torchvfa/**/*.py", messages)]
)
def test_what_is_advised_exists(files, read):
    advice = [(path.name, piece) for path in ROOT.glob(files) for piece in read(path)]
    assert advice
    assert not [(file, name) for file, piece in advice for name in unfounded(piece)]


@pytest.mark.parametrize(
    ("advice", "right"),
    [
        ("Transitions.from_minari(data, grid_size=3)", "Transitions.from_minari(data, grid_points=3)"),
        ("LSTD(RBFGrid(low, high, 3), penalty=1)", "LSTD(RBFGrid(low, high, 3), ridge=1)"),
        ("Transitions.read", "Transitions.load"),
        ("Lower learning_pace.", "Lower step_size."),
        ("Or pass num_acts= to learn Q.", "Or pass n_actions= to learn Q."),
        ("Use TDC or LSTDQ.", "Use TDC or LSTD."),
    ],
)
def test_advice_that_does_not_exist_is_found(advice, right):
    assert unfounded(advice)
    assert not unfounded(right)
