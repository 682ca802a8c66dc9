"""Estimates of an engine's own GPU memory. Engines measure that only after ftgen's cache has been made."""

from __future__ import annotations

# Captured graphs, and kernels that load late.
FIXED_BYTES = 2 << 30
# A sampler holds several f32 copies of each sequence's logits, and a layer many bf16 copies of each token.
BYTES_PER_LOGIT = 24
BYTES_PER_ACTIVATION = 64


def step_bytes(sequences: int, vocabulary: int, tokens: int, hidden: int) -> int:
    return BYTES_PER_LOGIT * sequences * vocabulary + BYTES_PER_ACTIVATION * tokens * hidden
