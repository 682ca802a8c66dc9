"""Progress and warnings while experts load."""

from __future__ import annotations

import contextlib
import sys
import time
import warnings
from collections.abc import Callable, Iterator

from ftgen import _native

Progress = Callable[[str, int, int], object]  # stage, done, total

QUIET_SECONDS = 2.0
LINE_SECONDS = 5.0


class _Display:
    """One line that a terminal rewrites, or a new line now and then. A short load shows nothing."""

    def __init__(self) -> None:
        self._due, self._is_open = time.monotonic() + QUIET_SECONDS, False

    def __call__(self, stage: str, done: int, total: int) -> None:
        if time.monotonic() < self._due or sys.stderr is None:
            return
        amount = (
            f"{done} of {total} kernels" if stage == "compiling" else f"{done / 2**30:.1f} of {total / 2**30:.1f} GiB"
        )
        self._is_open = sys.stderr.isatty()
        if self._is_open:
            print(f"\r\033[Kftgen: {stage} {amount}", end="", file=sys.stderr, flush=True)
        else:
            print(f"ftgen: {stage} {amount}", file=sys.stderr, flush=True)
            self._due = time.monotonic() + LINE_SECONDS

    def close(self) -> None:
        if self._is_open:
            print("\r\033[K", end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def loading(progress: Progress | bool) -> Iterator[Progress]:
    display = _Display()
    try:
        yield progress if callable(progress) else display if progress else lambda *_: None
    finally:
        display.close()
        pass_warnings_on()


def pass_warnings_on() -> None:
    for message in _native.take_warnings():
        warnings.warn(f"ftgen: {message}", RuntimeWarning, stacklevel=5)
