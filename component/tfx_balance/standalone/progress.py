"""A progress bar that appears only on long work."""

import contextlib
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO

Progress = Callable[[str, int, int], None]

_SECONDS_BEFORE_SHOWING = 2.0


class ProgressBar:
    """Call it with a step's name, how much of it is done, and how much there is. It leaves no trace when closed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._start = stream, time.monotonic()
        self._bar: Any = None
        self._step: str | None = None

    def __call__(self, step: str, done: int, total: int) -> None:
        if time.monotonic() - self._start < _SECONDS_BEFORE_SHOWING:
            return
        from tqdm import tqdm

        if self._bar is None or step != self._step or done < self._bar.n:
            self.close()
            words = re.sub(r"(?<=[a-z])[A-Z]", lambda letter: f" {letter[0].lower()}", step)
            form = "{desc}: {percentage:3.0f}% |{bar}| {remaining} left"
            self._bar = tqdm(
                desc=words, total=total, initial=done, file=self._stream, leave=False, bar_format=form
            )
            self._step = step
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


@contextlib.contextmanager
def reporting(progress: bool | Progress) -> Iterator[Progress | None]:
    """What to call for the argument `progress`. A bar would only clutter a log file, so that gets none."""
    if callable(progress):
        yield progress
    elif progress and sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules):
        with contextlib.closing(ProgressBar(sys.stderr)) as bar:
            yield bar
    else:
        yield None
