"""The example for candle, on the file that llama.cpp's tools write."""

import subprocess
from pathlib import Path

import pytest

MANIFEST = Path(__file__).parents[2] / "engines/candle/Cargo.toml"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "tokens", "continuation"), [("The capital of France is", 2, " Paris"), ("a, b, c, d,", 4, " e, f,")]
)
def test_it_continues_a_text(granite, text, tokens, continuation):
    command = ["cargo", "run", "--quiet", "--locked", "--manifest-path", MANIFEST, "--", granite, text, str(tokens)]
    assert subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.startswith(text + continuation)
