"""The cases of the CPU comparison, and the speed that ftgen is to reach in each."""

from dataclasses import dataclass

GEOMETRIES = {
    "small": (2048, 512, 256, 8),
    "medium": (2048, 768, 128, 8),
    "large": (3072, 1536, 128, 8),
    "gpt-oss": (2880, 2880, 32, 4),
}
FOUR_BIT = ("q4_k", "nvfp4", "mxfp4", "q4_0", "iq4_xs")
LOW_BIT = ("iq2_xxs", "iq3_s", "q2_k", "q3_k", "iq1_s")
OTHER_GGML = ("q4_1", "q5_0", "q5_1", "q5_k", "iq4_nl", "iq1_m", "iq2_xs", "iq2_s", "iq3_xxs", "tq1_0", "tq2_0", "f16")


@dataclass(frozen=True)
class Case:
    format: str
    geometry: str
    batches: tuple[int, ...]


@dataclass(frozen=True)
class Result:
    """Medians over the rounds. Times are in microseconds, by engine."""

    hardware: str
    format: str
    geometry: str
    batch: int
    times: dict[str, float]
    gbps: float
    ceiling_gbps: float

    def lead(self, *peers: str) -> float | None:
        """ftgen's speed over that of the fastest of these peers."""
        times = [self.times[peer] for peer in peers if peer in self.times]
        return min(times) / self.times["ftgen"] if times else None


@dataclass(frozen=True)
class Goal:
    against: str
    measured: float | None
    wanted: float
    # The goal is also reached if this one is.
    otherwise: "Goal | None" = None

    @property
    def met(self) -> bool:
        reached = self.measured is not None and self.measured >= self.wanted
        return reached or (self.otherwise is not None and self.otherwise.met)

    def __str__(self) -> str:
        measured = "not measured" if self.measured is None else f"{self.measured:.3g}x"
        return f"{measured} {self.against} ({'met' if self.met else 'MISSED'}: {self.wanted:g})"


SUITES = {
    "server": [
        *(Case(name, "medium", (1, 32, 512)) for name in (*FOUR_BIT, "bf16", "q8_0")),
        *(Case(name, size, (1, 32)) for name in FOUR_BIT[:2] for size in ("large", "small")),
        *(Case(name, "medium", (1,)) for name in LOW_BIT),
        *(Case(name, "medium", (1, 32)) for name in ("fp8_block", "q6_k")),
        Case("mxfp4", "gpt-oss", (1, 32)),
    ],
    "one-thread": [
        *(Case(name, size, (1,)) for name in FOUR_BIT[:2] for size in ("small", "large")),
        *(Case(name, "medium", (1,)) for name in (*FOUR_BIT, "bf16", "q8_0", "q6_k", *LOW_BIT, *OTHER_GGML)),
    ],
}


def goals(suite: str, result: Result, earlier: list[Result]) -> list[Goal]:
    def ceiling(wanted: float) -> Goal:
        return Goal("ceiling", result.gbps / result.ceiling_gbps, wanted)

    def ahead_of(peer: str, wanted: float, otherwise: Goal | None = None) -> Goal:
        return Goal(peer, result.lead(peer), wanted, otherwise)

    four_bit = result.format in FOUR_BIT
    if suite == "one-thread":
        lead = ahead_of("ggml", 1.4 if result.format in FOUR_BIT[:4] else 1.0)
        return [lead] if result.geometry == "medium" else [lead, ceiling(0.65)]
    if result.batch == 512:
        return [ahead_of("kt-kernel", 1.0) if result.format == "bf16" else ahead_of("ggml", 3.5)]
    if result.batch == 32:
        return [ceiling(0.8), *[ahead_of("FreeToken", 2.2)] * (four_bit and result.geometry == "medium")]
    if result.format in LOW_BIT:
        return [ahead_of("ggml", 2.3, ceiling(0.85))]
    found = [ceiling(0.85), *[Goal("best peer", result.lead("FreeToken", "ggml"), 1.4)] * four_bit]
    for other in earlier:
        if (result.geometry, other.geometry, other.format, other.batch) == ("small", "large", result.format, 1):
            found.append(Goal("large experts", result.gbps / other.gbps, 0.9))
    return found
