"""Keeps the messages of TensorFlow, Beam, TFX and pip off the terminal."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def log_to(path: Path) -> Iterator[None]:
    """From here on, only Python's `sys.stdout` reaches the terminal. Enter it before importing TFX.

    It lasts until the process ends, because TensorFlow has more to say while it shuts down.
    """
    # Google's client libraries would otherwise look for a cloud metadata server.
    os.environ.setdefault("NO_GCE_CHECK", "true")
    path.parent.mkdir(parents=True, exist_ok=True)
    sys.stdout.flush()
    sys.stdout, errors = (os.fdopen(os.dup(descriptor), "w", buffering=1) for descriptor in (1, 2))
    with path.open("w") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        print(f"{type(error).__name__}: {error}\nThe full log is in {path}.", file=errors)
        sys.exit(1)
