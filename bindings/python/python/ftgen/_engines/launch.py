"""What an adapter takes from `ftgen exec`, and what it tells it."""

from __future__ import annotations

import atexit
import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

from ftgen._errors import Error
from ftgen._experts import INSTANCES, Experts

REPORT_SECONDS = 0.5
# The default of `max_decode_tokens`, and its limit.
DECODE_TOKENS = range(64, 4097)


def is_asked() -> bool:
    return "FTGEN_OPTIONS" in os.environ


def options() -> dict[str, Any]:
    return dict(json.loads(os.environ.get("FTGEN_OPTIONS") or "{}"))


def options_over(budget: dict[str, int], largest_graph: int | None = None) -> dict[str, Any]:
    """The user's options, and for the rest what the engine's settings imply."""
    given = options()
    if given.keys() & {"slots", "cache_bytes", "reserve_bytes"}:
        budget = {}
    if largest_graph is not None:
        given.setdefault("max_decode_tokens", min(max(largest_graph, DECODE_TOKENS[0]), DECODE_TOKENS[-1]))
    return budget | given


def is_known(engine: str, version: str, known: str) -> bool:
    """An adapter relies on names that the engine may change in any release."""
    if f"{version}.".startswith(f"{known}."):
        return True
    reason = f"ftgen knows {engine} {known}, not {version}, which runs without it"
    print(f"ftgen: warning: {reason}", file=sys.stderr)
    _report.decline(reason)
    return False


def refuse_any(obstacles: dict[str, bool]) -> None:
    """Raises with the first reason that applies."""
    for reason, applies in obstacles.items():
        if applies:
            raise Error(reason)


def decline(model: str, engine: str, reason: object) -> None:
    print(f"ftgen: {model} is left to {engine}: {reason}", file=sys.stderr)
    _report.decline(str(reason))


def announce(model: str, experts: Experts) -> None:
    print(f"ftgen: serving {len(experts.layers)} expert layers of {model} on {experts.backend}", file=sys.stderr)
    _report.watch(experts)


class _Report:
    """What `ftgen exec` gathers. Servers end their workers by a signal, so it is kept current while they run."""

    def __init__(self) -> None:
        self._declined: list[dict[str, Any]] = []
        self._instances: list[dict[str, Any]] = []
        self._steps: dict[int, int] = {}
        self._written, self._lock = "", threading.Lock()

    def decline(self, reason: str) -> None:
        self._declined.append({"layer": None, "reason": reason})
        self._write()

    def watch(self, experts: Experts) -> None:
        """The instance's own report is taken now: reading the GPU's counters later could break a capture."""
        if not self._instances:
            threading.Thread(target=self._keep_writing, daemon=True).start()
            atexit.register(self._write)
        self._instances.append(experts.report())

    def _write(self) -> None:
        with self._lock:
            self._steps |= {handle: experts._steps for handle, experts in list(INSTANCES.items())}
            steps = sum(self._steps.values())
            text = json.dumps({"steps": steps, "declined": self._declined, "instances": self._instances})
            folder = Path(os.environ.get("FTGEN_REPORT", ""))
            if text != self._written and folder.name and folder.is_dir():
                pending = folder / f"python-{os.getpid()}"
                pending.write_text(text)
                pending.replace(pending.with_suffix(".json"))
                self._written = text

    def _keep_writing(self) -> None:
        while True:
            self._write()
            time.sleep(REPORT_SECONDS)


_report = _Report()
