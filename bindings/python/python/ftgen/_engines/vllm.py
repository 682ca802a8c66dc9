"""`ftgen exec -- vllm serve`. vLLM calls `register` in each of its processes, as an entry point."""

from __future__ import annotations

from importlib.metadata import version

from ftgen._engines import launch


def register() -> None:
    if launch.is_asked() and launch.is_known("vLLM", version("vllm"), "0.36"):
        # It subclasses vLLM's classes, which another release may lack.
        from ftgen._engines import vllm_loader

        vllm_loader.register()
