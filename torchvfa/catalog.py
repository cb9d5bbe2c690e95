"""The configs that ship with the library."""

from pathlib import Path

_PACKAGE = Path(__file__).parent


def shipped_configs() -> dict[str, Path]:
    """Each config's path, by name. They are inside the package in a wheel, and beside it in a checkout."""
    folder = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_config(name: str) -> Path:
    """The file ``name``, or else the shipped config of that name, with or without ``configs/`` and ``.yaml``."""
    if (path := Path(name).expanduser()).is_file():
        return path
    shipped = shipped_configs().get(name.removeprefix("configs/").removesuffix(".yaml"))
    if shipped:
        return shipped
    raise FileNotFoundError(f"config must be a YAML file or a name that `torchvfa configs` lists, got {name!r}.")
