"""vLLM's whole engine, for compare.py."""

from __future__ import annotations

import os
from typing import Any

import arm
import torch

# A random model soon repeats itself, and would then never miss. This much heat leaves the tokens to the seed.
TEMPERATURE = 2.0


class Vllm:
    def __init__(self, folder: str, settings: dict[str, Any]) -> None:
        os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
        import vllm

        self._sampling = vllm.SamplingParams
        # The arms share a card, so none may size itself by the free memory.
        memory = {"kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.1}
        sizes = {"max_num_seqs": 8, "max_model_len": 4608, "max_num_batched_tokens": 8192}
        self._llm = vllm.LLM(folder, logprobs_mode="raw_logits", **memory, **sizes, **settings)
        self._ftgen = arm.FtgenHits()

    def _run(self, prompts: list[list[int]], steps: int, **more: int) -> Any:
        sampling = [
            self._sampling(max_tokens=steps, ignore_eos=True, temperature=TEMPERATURE, seed=prompt[0], **more)
            for prompt in prompts
        ]
        return self._llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)

    def generate(self, prompts: list[list[int]], steps: int) -> None:
        self._run(prompts, steps)

    def logits(self, prompt: list[int], steps: int) -> torch.Tensor:
        """It gives out only the logits of given tokens, and only for a prompt."""
        (tokens,) = arm.draw(1, 16 * steps + 1, prompt[0])
        scored = self._run([tokens], 1, prompt_logprobs=0)[0].prompt_logprobs[1:]
        return torch.tensor([row[token].logprob for row, token in zip(scored, tokens[1:], strict=True)]).view(steps, -1)

    def hit_rate(self) -> float | None:
        return self._ftgen.since_last_call()


if __name__ == "__main__":
    arm.serve(Vllm)
