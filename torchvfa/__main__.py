"""The ``torchvfa`` command."""

import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torchvfa
from torchvfa.catalog import shipped_configs
from torchvfa.command import options
from torchvfa.command.errors import one_line


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a subcommand. Bad input ends it with a short message and a non-zero exit status."""
    if arguments is None:
        _set_up_process()
    if str(Path.cwd()) not in sys.path:  # for `--env tasks:Name-v0`, as under `python -m`
        sys.path.append(str(Path.cwd()))
    try:
        _run(arguments)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if os.environ.get("TORCHVFA_TRACEBACK"):
            raise
        sys.exit(f"torchvfa: error: {one_line(error)}")


def _run(arguments: Sequence[str] | None) -> None:
    typed, rest = options.main_parser().parse_known_args(arguments)
    if typed.command == "fit":
        _fit(rest)
    elif rest:
        raise ValueError(f"{typed.command} does not take {' '.join(rest)}. See its --help.")
    elif typed.command == "configs":
        for name, path in shipped_configs().items():
            print(f"{name:32}{path.read_text(encoding='utf-8').splitlines()[0].removeprefix('#')}")
    elif typed.command == "export":
        torchvfa.export(torchvfa.load(typed.path), target := Path(typed.target).expanduser())
        print(f"Policy:        {target}")
    else:
        with _importing():
            from torchvfa.command import evaluate
        evaluate.run(typed)


def _fit(arguments: list[str]) -> None:
    typed = options.fit_parser().parse_known_args(arguments)[0]
    if typed.help:
        print(options.FIT_HELP, end="")
        sys.exit(0)
    if not arguments:
        raise ValueError(options.NOTHING_TO_LEARN)
    if typed.seeds is None or typed.full_help:
        with _importing():
            from torchvfa.command import fit
        fit.run(arguments)
    elif typed.ckpt_path:
        raise ValueError("--seeds starts new runs, so it cannot go with --ckpt_path. Resume each run separately.")
    else:
        from torchvfa.command import seeds

        seeds.run(arguments, range(typed.seed or 0, (typed.seed or 0) + typed.seeds))


def _set_up_process() -> None:
    """Change process-wide settings. This is skipped when `main` is called from another program."""
    # Read when torch loads. Busy-waiting threads make a run ten times slower if another process uses a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the console's encoding may lack λ
    atexit.register(gc.freeze)  # so that the collection at exit skips the objects of torch and Lightning


@contextmanager
def _importing() -> Iterator[None]:
    """Pause the garbage collector, which would otherwise run many times while torch and Lightning are imported."""
    fresh = "torch" not in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if fresh:
            gc.freeze()
        gc.enable()


if __name__ == "__main__":
    main()
