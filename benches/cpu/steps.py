"""What the Python peers share: arguments, random inputs, and the protocol that `compare.py` speaks to every peer.

A peer is started with FORMAT HIDDEN INTERMEDIATE EXPERTS TOP_K THREADS FOOTPRINT_MIB. It fills its weights and prints
`ready`, or ends without a word if it cannot run the case. For each batch size that it then reads, it takes one turn
and prints the median microseconds of a step.
"""

import itertools
import math
import mmap
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
RNG = np.random.default_rng(0)
HUGE_PAGE = 2 << 20
MAX_TOKENS = 512
MIN_STEPS, TURN_US = 2, 60_000


@dataclass(frozen=True)
class Case:
    format: str
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    threads: int
    footprint_mib: int

    @staticmethod
    def from_arguments() -> "Case":
        return Case(sys.argv[1], *map(int, sys.argv[2:]))

    def layers(self, expert_bytes: int) -> int:
        return math.ceil((self.footprint_mib << 20) / (expert_bytes * self.experts))


def to_bf16(values: Array) -> Array:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def from_bf16(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def random_bf16(scale: float, *shape: int) -> Array:
    """Magnitudes in [scale / 8, scale), either sign."""
    magnitude = to_bf16(scale * (0.125 + 0.875 * RNG.random(shape, np.float32)))
    return np.asarray(magnitude | RNG.integers(0, 2, shape, np.uint16) << 15)


def huge_copies(array: Array, count: int) -> Array:
    """Room for `count` arrays of this shape and type, in huge pages."""
    memory = mmap.mmap(-1, count * array.nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(memory, np.uint8)
    aligned = whole[-whole.ctypes.data % HUGE_PAGE :][: count * array.nbytes]
    return aligned.view(array.dtype).reshape(count, *array.shape)


class Tokens:
    """The inputs and the output of a step."""

    def __init__(self, case: Case, id_type: type[np.integer[Any]]) -> None:
        self.x, self.y = (huge_copies(np.empty(case.hidden, np.uint16), MAX_TOKENS) for _ in range(2))
        self.x[:] = random_bf16(2, MAX_TOKENS, case.hidden)
        self.ids = np.zeros((MAX_TOKENS, case.top_k), id_type)
        self.weights = ((0.5 + RNG.random((MAX_TOKENS, case.top_k))) / case.top_k).astype(np.float32)


def serve(
    case: Case, tokens: Tokens, layers: int, run: Callable[[int, int], object], say: Callable[[str], object]
) -> None:
    """Times `run(layer, batch)` with fresh routes, layer after layer."""
    rotation = itertools.cycle(range(layers))

    def step(batch: int) -> float:
        tokens.ids[:batch] = RNG.random((batch, case.experts)).argpartition(case.top_k - 1)[:, : case.top_k]
        layer, begin = next(rotation), time.perf_counter_ns()
        run(layer, batch)
        return (time.perf_counter_ns() - begin) / 1e3

    say("ready")
    for batch in map(int, sys.stdin):
        step(batch)
        times: list[float] = []
        while len(times) < MIN_STEPS or sum(times) < TURN_US:
            times.append(step(batch))
        y = from_bf16(tokens.y[:batch])
        if not (np.isfinite(y).all() and y.any(axis=1).all()):
            sys.exit("the output is empty or not finite")
        say(f"{statistics.median(times):.1f}")
