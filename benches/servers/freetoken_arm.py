"""FreeToken's whole engine, for compare.py."""

from __future__ import annotations

import re
import tempfile
from typing import Any

import arm
import torch
from freetoken.core import SamplingParams
from freetoken.engine.config import EngineConfig
from freetoken.llm import LLM
from random_model import VOCABULARY

MOST_SEQUENCES = 8
KEPT_LOGITS = 2048


class FreeToken:
    def __init__(self, folder: str, settings: dict[str, Any]) -> None:
        # Its own address is a fixed port, which the arms cannot share.
        self._rendezvous = tempfile.TemporaryDirectory()
        EngineConfig.distributed_addr = f"file://{self._rendezvous.name}/ranks"
        # The arms load at once, and full teams of spinning threads would take minutes. Its CPU pool is apart.
        torch.set_num_threads(2)
        self._llm = LLM(
            folder, max_running_req=MOST_SEQUENCES, num_page_override=1 << 16, moe_collect_stats=True, **settings
        )
        # Its own log would take the counts.
        self._llm.status_reporter.moe_stats = None
        self._llm.engine.sampler.sample = self._sample
        self._ftgen = arm.FtgenHits()
        self._kept: list[torch.Tensor] | None = None

    def _sample(self, logits: torch.Tensor, _: object) -> Any:
        """A random model soon repeats itself, and would then never miss. All arms get seeded tokens instead."""
        if self._kept is not None:
            self._kept.append(logits[0, :KEPT_LOGITS].clone())
        return next(self._tokens)[: len(logits)]

    def generate(self, prompts: list[list[int]], steps: int) -> None:
        generator = torch.Generator().manual_seed(prompts[0][0])
        self._tokens = iter(torch.randint(3, VOCABULARY, (2 * steps + 8, MOST_SEQUENCES), generator=generator).cuda())
        self._llm.generate(prompts, SamplingParams(max_tokens=steps, ignore_eos=True))

    def logits(self, prompt: list[int], steps: int) -> torch.Tensor:
        self._kept = []
        self.generate([prompt], steps)
        kept, self._kept = self._kept, None
        return torch.stack(kept[:steps]).float().cpu()

    def hit_rate(self) -> float | None:
        cache = self._llm.engine.moe_offload_cache
        if cache is None:
            return self._ftgen.since_last_call()
        found = re.search(r"hit ([\d.]+)%", cache.decode_stats_line() or "")
        return float(found[1]) / 100 if found else None


if __name__ == "__main__":
    arm.serve(FreeToken)
