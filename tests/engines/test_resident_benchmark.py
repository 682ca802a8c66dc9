"""The parts of benches/gpu/resident.py that need no GPU."""

import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "benches/gpu"))

from resident_layer import ftgen_on, random_weights, reference, steps_of
from resident_tables import BITS, against_peers
from torch_peer import Shape, rel_error


@pytest.mark.parametrize("fmt", BITS)
def test_ftgen_reads_the_peers_weights_as_the_reference_does(fmt):
    shape = Shape(256, 256, 6, 2)
    layer, step = random_weights(shape, fmt), steps_of(shape, 9, "skewed")[0]
    y = ftgen_on(layer, backend="cpu", precision="precise")(step.x.float(), step.ids, step.weights)
    assert rel_error(y, reference(layer, step)) < 6e-3


def test_the_best_peer_is_right_and_has_inputs_as_exact():
    def timed(engine, inputs, us, error=0.005):
        case = dict(case="time", format="mxfp4", shape=[2048, 512, 256, 8], routes="uniform", tokens=512, distinct=256)
        return dict(case, engine=engine, inputs=inputs, us=us, rel_error=error)

    rows = [dict(case="ceilings", read_gbps=3230, bf16_tflops=740, fp8_tflops=1421)]
    rows += [timed("ftgen", "bf16", 200), timed("ftgen", "fp8", 150)]
    rows += [timed("exact", "bf16", 220), timed("rough", "fp8", 180, 0.045), timed("wrong", "bf16", 100, 0.5)]
    _, in_bf16, in_fp8 = against_peers(rows)
    assert in_bf16[-3:] == ["exact", "220", "**1.10x**"] and in_bf16[6] == "1.51x"
    assert in_fp8[-3:] == ["rough", "180", "1.20x"]
