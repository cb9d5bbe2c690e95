"""Errors as the command reports them."""

_LONGEST = 500


def one_line(error: Exception) -> str:
    """An error's message on one line. One that is not about bad input also gets its type, and a hint on tracebacks."""
    text = " ".join(str(error).split())
    if not isinstance(error, ValueError | TypeError | OSError | MemoryError):
        text = f"{type(error).__name__}: {text} (set TORCHVFA_TRACEBACK=1 to see where)"
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]} … {text[-_LONGEST // 2 :]}"
