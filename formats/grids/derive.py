"""Writes the IQ codebooks beside this file, by having the `gguf` package decode one probe block per index.

An entry is a little-endian word that holds the rank of weight j's magnitude in the low nibble of byte j, and that of
weight 4 + j in its high nibble.
"""

from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import dequantize

# Format: (index bits, weights per index, the byte that holds the first index's high bits, from its bit 0).
# Each block opens with an f16 scale and the first index's low byte.
PROBES = {
    "iq1_s": (11, 8, 34),
    "iq2_xxs": (8, 8, 3),
    "iq2_xs": (9, 8, 3),
    "iq2_s": (10, 8, 66),
    "iq3_xxs": (8, 4, 3),
    "iq3_s": (9, 4, 66),
}


def main() -> None:
    for name, (bits, width, high_byte) in PROBES.items():
        kind = GGMLQuantizationType[name.upper()]
        index = np.arange(1 << bits)
        blocks = np.zeros((len(index), GGML_QUANT_SIZES[kind][1]), np.uint8)
        blocks[:, :2] = np.array([1], np.float16).view(np.uint8)
        blocks[:, 2], blocks[:, high_byte] = index % 256, index // 256
        values = dequantize(blocks, kind)[:, :width]
        ranks = np.searchsorted(np.unique(values), values).astype(np.uint8)
        entries = ranks[:, :4] | ranks[:, 4:] << 4 if width == 8 else ranks
        Path(__file__).with_name(f"{name}.bin").write_bytes(entries.tobytes())


if __name__ == "__main__":
    main()
