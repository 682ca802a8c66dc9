"""One process of compare.py: a whole engine with some settings, which times what its standard input asks for."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any, Protocol

import torch
from random_model import VOCABULARY

SHORT_PROMPT = 4
SHORT_ANSWER = 4


class Engine(Protocol):
    def generate(self, prompts: list[list[int]], steps: int) -> None: ...

    def logits(self, prompt: list[int], steps: int) -> torch.Tensor:
        """Rows of logits along one sequence, whose tokens are the same in every arm."""

    def hit_rate(self) -> float | None:
        """Since the last call."""


def draw(batch: int, length: int, seed: int) -> Any:
    return torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed)).tolist()


def seconds(engine: Engine, prompts: list[list[int]], steps: int) -> float:
    start = time.perf_counter()
    engine.generate(prompts, steps)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def answer(engine: Engine, what: str, batch: int, length: int, seed: int) -> dict[str, Any]:
    if what == "logits":
        return {"logits": engine.logits(draw(1, SHORT_PROMPT, seed)[0], length).tolist()}
    if what == "prompt":
        return {"rate": batch * length / seconds(engine, draw(batch, length, seed), 1), "hits": None, "recall": None}
    # Two lengths cancel the prompt's time.
    short = seconds(engine, draw(batch, SHORT_PROMPT, 2 * seed), SHORT_ANSWER)
    engine.hit_rate()
    long = seconds(engine, draw(batch, SHORT_PROMPT, 2 * seed + 1), SHORT_ANSWER + length)
    return {"rate": batch * length / (long - short), "hits": engine.hit_rate(), "recall": recall()}


def serve(start: Callable[[str, dict[str, Any]], Engine]) -> None:
    # Engines log to the standard output.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    engine = start(sys.argv[1], json.loads(sys.argv[2]))
    for line in sys.stdin:
        print(json.dumps(answer(engine, *json.loads(line))), file=answers, flush=True)


def ftgen_report() -> Any:
    """The only thing that an arm knows of ftgen. It is empty in a stock engine."""
    instances = getattr(sys.modules.get("ftgen._experts"), "INSTANCES", {})
    return next((experts.report()["gpu"] for experts in instances.values()), {})


def recall() -> float | None:
    """The share of the routes that looking ahead has guessed so far."""
    ahead = ftgen_report().get("look_ahead")
    return ahead["recalled"] / ahead["routed"] if ahead and ahead["routed"] else None


class FtgenHits:
    def __init__(self) -> None:
        self._counted = {"missing": 0, "active": 0}

    def since_last_call(self) -> float | None:
        total = ftgen_report().get("total", self._counted)
        missing, active = (total[name] - self._counted[name] for name in ("missing", "active"))
        self._counted = total
        return 1 - missing / active if active else None
