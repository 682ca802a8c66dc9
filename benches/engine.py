#!/usr/bin/env python3
"""A whole transformers model with ftgen's experts, beside transformers' own implementations.

Each engine runs in a process of its own, so that its peak memory is its own. The expert layers' time is taken by hooks,
which on a GPU also wait for it, in a pass apart from the one that counts tokens per second.
"""

import argparse
import multiprocessing
import resource
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import ftgen
import torch
import transformers

OWN = ("eager", "grouped_mm", "batched_mm")


def load(engine: str, arguments: argparse.Namespace) -> Any:
    if engine in OWN:
        model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, experts_implementation=engine)
        return model.to(arguments.device)
    slots = arguments.slots if engine in ("offload", "hybrid") else None
    return ftgen.hf.load(arguments.model, gguf=arguments.gguf, backend=engine, slots=slots, device=arguments.device)


def measure(engine: str, arguments: argparse.Namespace) -> list[str]:
    model, on_gpu = load(engine, arguments), arguments.device != "cpu"
    label = f"transformers, {engine}" if engine in OWN else f"ftgen, {engine}"
    torch.manual_seed(0)
    # Newer releases of transformers rename the cache's keyword, and warn of the old one.
    warnings.simplefilter("ignore", FutureWarning)
    transformers.logging.set_verbosity_error()
    tokens = torch.randint(model.config.vocab_size, (1, arguments.prompt + arguments.tokens), device=arguments.device)

    def now() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def timed(work: Callable[[], object]) -> float:
        start = now()
        work()
        return now() - start

    def decode() -> tuple[float, float]:
        """The median token's seconds: in all, and between the hooks."""
        cache, whole, hooked = model(tokens[:, :8]).past_key_values, [], []
        for step in tokens[:, -arguments.tokens :].split(1, 1):
            spent.clear()
            whole.append(timed(partial(model, step, past_key_values=cache)))
            hooked.append(sum(spent))
        return statistics.median(whole), statistics.median(hooked)

    def compiled_rate() -> float:
        """With a static cache, `generate` compiles and replays a graph. Two lengths cancel the prompt's time."""

        def generate(count: int) -> float:
            settings = {"min_new_tokens": count, "max_new_tokens": count, "cache_implementation": "static"}
            return timed(lambda: model.generate(tokens[:, :8], do_sample=False, **settings))

        short: int = arguments.tokens
        long = 4 * short
        generate(long)
        return (long - short) / (min(generate(long) for _ in range(3)) - min(generate(short) for _ in range(3)))

    if arguments.compiled:
        return [label, "-", f"{compiled_rate():.1f}", "-", "-"]
    spent: list[float] = []
    with torch.no_grad():
        # batched_mm copies an expert for each route, so a prompt would not fit in memory.
        rounds = 0 if engine == "batched_mm" else 2
        prompts = [timed(lambda: model(tokens[:, : arguments.prompt], logits_to_keep=1)) for _ in range(rounds)]
        token_seconds, _ = decode()
        for name, module in model.named_modules():
            if name.endswith(".experts"):
                module.register_forward_pre_hook(lambda *_: spent.append(-now()))
                module.register_forward_hook(lambda *_: spent.append(now()))
        _, expert_seconds = decode()
    return [
        label,
        f"{1e3 * expert_seconds:.2f}",
        f"{1 / token_seconds:.1f}",
        f"{arguments.prompt / min(prompts):.0f}" if prompts else "-",
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--engines", nargs="+", default=[*OWN, "cpu"], help="transformers' names and ftgen's backends")
    parser.add_argument("--device", default="cpu", help="where torch runs")
    parser.add_argument("--gguf", help="take ftgen's experts from this file")
    parser.add_argument("--slots", type=int, help="the cache of offload and hybrid")
    parser.add_argument("--compiled", action="store_true", help="time only `generate` with a static cache")
    parser.add_argument("--prompt", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=48)
    arguments = parser.parse_args()
    print(
        "| experts | their ms per token | decode, tokens/s | prompt, tokens/s | peak host GiB |\n|---|--:|--:|--:|--:|"
    )
    for engine in arguments.engines:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(f"| {' | '.join(process.submit(measure, engine, arguments).result())} |", flush=True)


if __name__ == "__main__":
    main()
