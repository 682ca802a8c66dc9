"""One run of FreeToken's whole engine, for compare.py. It knows nothing of ftgen but how to read its hit rate."""

from __future__ import annotations

import json
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch
from freetoken.core import SamplingParams
from freetoken.llm import LLM
from random_model import VOCABULARY

ROUNDS, STEPS, PROMPT = 3, 128, 4096


def feed_fixed_tokens(engine: Any, logits: list[torch.Tensor]) -> None:
    """A random model soon repeats itself, and would then never miss. All arms get the same seeded tokens instead."""
    tokens = torch.randint(3, VOCABULARY, (1 << 14, 8), generator=torch.Generator().manual_seed(0)).to(engine.device)
    rows = iter(tokens)

    def sample(batch_logits: torch.Tensor, _: object) -> Any:
        if len(logits) < STEPS:
            logits.append(batch_logits[0].clone())
        return next(rows)[: len(batch_logits)]

    engine.sampler.sample = sample


def hit_rate(engine: Any, counted: dict[str, int]) -> float | None:
    """Since the last call."""
    torch.cuda.synchronize()
    if engine.moe_offload_cache is not None:
        found = re.search(r"hit ([\d.]+)%", engine.moe_offload_cache.decode_stats_line() or "")
        return float(found[1]) / 100 if found else None
    total = engine.ftgen_experts.report()["gpu"]["total"]
    missing, active = (total[name] - counted.get(name, 0) for name in ("missing", "active"))
    counted |= total
    return 1 - missing / active if active else None


def main() -> None:
    folder, settings, output = sys.argv[1], json.loads(sys.argv[2]), Path(sys.argv[3])
    llm = LLM(folder, max_running_req=8, num_page_override=1 << 16, moe_collect_stats=True, **settings)
    # Its own log would take the counts.
    llm.status_reporter.moe_stats = None
    logits: list[torch.Tensor] = []
    feed_fixed_tokens(llm.engine, logits)
    generator = torch.Generator().manual_seed(1)

    def seconds(batch: int, prompt: int, steps: int) -> float:
        prompts = torch.randint(3, VOCABULARY, (batch, prompt), generator=generator).tolist()
        start = time.perf_counter()
        llm.generate(prompts, SamplingParams(max_tokens=steps, ignore_eos=True))
        torch.cuda.synchronize()
        return time.perf_counter() - start

    results: dict[str, Any] = {}
    counted: dict[str, int] = {}
    for batch in (1, 8):
        seconds(batch, 4, STEPS)
        hit_rate(llm.engine, counted)
        # Two lengths cancel the prompt's time.
        spans = [seconds(batch, 4, 8 + STEPS) - seconds(batch, 4, 8) for _ in range(ROUNDS)]
        rates = [batch * STEPS / span for span in spans]
        results[f"decode, batch {batch}"] = {"rates": rates, "hits": hit_rate(llm.engine, counted)}
    rates = [PROMPT / seconds(1, PROMPT, 1) for _ in range(1 + ROUNDS)][1:]
    results[f"prompt of {PROMPT}"] = {"rates": rates, "hits": None}
    torch.save({"results": results, "logits": torch.stack(logits).float().cpu()}, output)


if __name__ == "__main__":
    main()
