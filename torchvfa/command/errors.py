"""Errors as the command reports them."""

_LONGEST = 500


def one_line(error: Exception) -> str:
    """An error's message on one line. An unexpected error also gets its type, and a hint on tracebacks."""
    text = " ".join(str(error).split())
    if not (isinstance(error, ValueError | TypeError | OSError | MemoryError) or "pip install" in text):
        text = f"{type(error).__name__}: {text} (set TORCHVFA_TRACEBACK=1 to see where)"
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]} … {text[-_LONGEST // 2 :]}"
