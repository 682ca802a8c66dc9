"""Real builds of llama.cpp, run as users run them: through `ftgen exec`, in an environment that has been cleared."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "benches/llama_cpp"))

import driver  # noqa: E402
import models  # noqa: E402

FTGEN = Path(os.environ.get("FTGEN_BIN", ROOT / "target/debug/ftgen"))
BUILDS = Path(os.environ["FTGEN_LLAMA_CPP"])
CUDA_BUILDS = ["cuda", "cuda-without-openmp"]
# Where this machine keeps its compilers and their output. No variable that changes what ftgen does is passed on.
KEPT = "PATH", "HOME", "RUSTUP_HOME", "FTGEN_CACHE", "FTGEN_LLVM", "LD_LIBRARY_PATH"
ENVIRONMENT = {name: os.environ[name] for name in KEPT if name in os.environ}

TINY = models.Geometry("qwen3moe", 3, 256, 256, 16, 4, 4, 2, 64, 512, Kind.Q8_0, models.Q4_K_M)
SHAPES = {
    "plain": TINY,
    "scaled": replace(TINY, scaled=True),
    "biased": replace(TINY, architecture="gpt-oss", expert_kinds=(Kind.MXFP4,) * 3),
    "ungated": replace(TINY, architecture="nemotron_h_moe"),
    "one route": replace(TINY, top_k=1, expert_kinds=(Kind.Q8_0,) * 3),
}
LARGE = replace(models.QWEN3_30B, layers=6, vocabulary=TINY.vocabulary)
# A prompt, then tokens one by one, then short batches.
RUNS = ["run 100 4", "run 1 24", "run 3 8"]


def prefix_of(build):
    if not (BUILDS / build).exists():
        pytest.skip(f"llama.cpp {build} is not installed")
    return BUILDS / build


@dataclass
class Outcome:
    logits: list  # for each `run`
    answers: list
    report: dict
    errors: str


@pytest.fixture
def llama(tmp_path):
    """Runs commands of the driver. `ftgen` has the options of `ftgen exec`, or is None for stock llama.cpp."""

    def run(build, model, commands=RUNS, ftgen=(), wrapper=(), variables=None, **settings):
        report, logits, errors = tmp_path / "report.json", tmp_path / "logits", tmp_path / "errors"
        report.write_text("{}")
        if ftgen is not None:
            wrapper = [FTGEN, "exec", "--report", report, *ftgen, "--", *wrapper]
        outcome, environment = Outcome([], [], {}, ""), ENVIRONMENT | (variables or {})
        with errors.open("w") as stream:
            process = driver.Driver(driver.build(prefix_of(build)), model, settings, wrapper, environment, stream)
            try:
                for command in commands:
                    outcome.answers.append(process.ask(f"{command} 1 {logits}" if command[:3] == "run" else command))
                    if command[:3] == "run":
                        outcome.logits.append(np.fromfile(logits, np.float32).reshape(int(command.split()[2]), -1))
                process.close()
            except RuntimeError as error:
                raise RuntimeError(errors.read_text()[-3000:]) from error
        outcome.report, outcome.errors = json.loads(report.read_text()), errors.read_text()
        return outcome

    return run


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models é")
    files = {name: models.write(folder / f"{name}.gguf", shape) for name, shape in SHAPES.items()}
    return files | {"lora": models.write_lora(folder / "lora.gguf", TINY)}


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """A model of 2.2 GiB."""
    return models.write(tmp_path_factory.mktemp("large") / "model.gguf", LARGE, with_words=True)


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Two layers of the large model, beside which a compiler is large."""
    return models.write(tmp_path_factory.mktemp("small") / "model.gguf", replace(LARGE, layers=2))


@pytest.fixture(scope="session")
def large_lora(large):
    return models.write_lora(large.with_name("lora.gguf"), LARGE)


def error_of(got, want):
    """Of the median token: the two round differently, which now and then changes a later layer's routes."""
    return float(np.median(np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)))


def assert_like_stock(ours, stock, bound=2.5e-2):
    errors = [error_of(got, want) for got, want in zip(ours.logits, stock.logits, strict=True)]
    assert max(errors) <= bound, errors


def assert_served(outcome, steps=1):
    assert outcome.report["steps"] >= steps and not outcome.report["declined"], outcome.errors
    assert "warning" not in outcome.errors


@pytest.fixture(scope="session")
def granite(tmp_path_factory):
    """A released model, converted and quantized by llama.cpp's own tools."""
    model, folder = BUILDS / "granite-q4_k_m.gguf", tmp_path_factory.mktemp("granite")
    if not model.exists():
        from huggingface_hub import snapshot_download

        converter = prefix_of("checkout") / "convert_hf_to_gguf.py"
        quantizer = prefix_of("9222") / "bin/llama-quantize"
        source, wide = snapshot_download("ibm-granite/granite-3.1-1b-a400m-instruct"), folder / "bf16.gguf"
        subprocess.run([sys.executable, converter, source, "--outtype", "bf16", "--outfile", wide], check=True)
        subprocess.run([quantizer, wide, model.with_suffix(".part"), "Q4_K_M"], check=True)
        model.with_suffix(".part").rename(model)
        wide.unlink()
    return model
