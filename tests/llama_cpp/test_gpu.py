"""The plug-in beside ggml-cuda, against the same llama.cpp without it. `docs/testing.md` says how to run these."""

import numpy as np
import pytest
from conftest import CUDA_BUILDS, RUNS, SHAPES, TINY, assert_like_stock, assert_served, error_of

STEPS = TINY.layers * (4 + 24 + 8)
FEW_SLOTS = ["--slots", "12"]


def both(llama, model, commands=RUNS, ftgen=(), **settings):
    settings = {"cpu_moe": 1, "threads": 4} | settings
    ours, stock = (llama("cuda", model, commands, options, **settings) for options in (ftgen, None))
    assert_like_stock(ours, stock)
    return ours, stock


def cache_of(outcome):
    return outcome.report["instances"][-1]["gpu"]


@pytest.mark.parametrize("mmap", [1, 0])
@pytest.mark.parametrize("shape", SHAPES)
def test_logits_match_stock(llama, tiny, shape, mmap):
    ours, _ = both(llama, tiny[shape], ftgen=FEW_SLOTS, mmap=mmap, warm_up=1)
    assert_served(ours, STEPS)
    assert cache_of(ours)["total"]["missing"] > 0 and cache_of(ours)["wait"] == "spin"


@pytest.mark.parametrize("backend", ["cpu", "gpu", "offload"])
def test_the_other_backends(llama, tiny, backend):
    ours, _ = both(llama, tiny["plain"], ftgen=["--backend", backend, *FEW_SLOTS])
    assert_served(ours, STEPS)
    assert ours.report["instances"][0]["backend"] == backend


def test_the_cache_takes_the_free_memory_after_the_warm_up_and_yields_it_to_a_new_context(llama, tiny):
    slots = [
        sum(cache_of(both(llama, tiny["plain"], commands, warm_up=1)[0])["slots"])
        for commands in (["run 1 5"], RUNS, [*RUNS, "context"])
    ]
    assert slots == [0, TINY.layers * TINY.experts, 0]


@pytest.mark.parametrize("gpu_layers", [0, 2])
def test_layers_whose_attention_is_on_the_host_stay_there(llama, tiny, gpu_layers):
    ours, _ = both(llama, tiny["plain"], gpu_layers=gpu_layers)
    assert_served(ours, STEPS)
    assert len(ours.report["instances"]) == 1 + bool(gpu_layers)


def test_a_model_that_is_all_on_the_gpu_is_left_alone(llama, tiny):
    ours, stock = both(llama, tiny["plain"], cpu_moe=0)
    assert_like_stock(ours, stock, 0)
    assert "--cpu-moe" in ours.errors


@pytest.mark.parametrize("mmap", [1, 0])
def test_a_lora_a_callback_and_llama_cpps_own_cache(llama, tiny, mmap):
    ours, stock = both(llama, tiny["plain"], ["run 1 24", f"lora {tiny['lora']}", *RUNS], mmap=mmap)
    assert error_of(stock.logits[2], stock.logits[0]) > 0.1, "the adapter matters"
    assert [layer["layer"] for layer in ours.report["declined"]] == [0]
    assert len(both(llama, tiny["biased"], callback=1, mmap=mmap)[0].report["declined"]) == TINY.layers
    both(llama, tiny["plain"], cache_mib=3, mmap=mmap)


@pytest.mark.parametrize("mmap", [1, 0])
@pytest.mark.parametrize("shape", ["biased", "scaled"])
def test_declined_layers_run_where_stock_runs_them(llama, tiny, shape, mmap):
    """The GPU rounds otherwise than the CPU, so the bits tell who has computed the prompt."""
    commands = ["run 1 1", "run 100 2", "run 1 4", "reload", "run 1 1"]
    ours, stock = both(llama, tiny[shape], commands, callback=1, mmap=mmap)
    assert np.array_equal(ours.logits[1], stock.logits[1]) and np.array_equal(ours.logits[2], stock.logits[2])


def test_contexts_share_a_model_that_can_be_loaded_again(llama, tiny):
    commands = ["run 1 24", "context", "run 1 24", "reload", "context", "run 1 24"]
    ours = llama("cuda", tiny["plain"], commands, FEW_SLOTS, cpu_moe=1)
    alone, *pairs = (logits.ravel() for logits in ours.logits)
    assert all(np.array_equal(pair, np.tile(alone, 2)) for pair in pairs)
    assert_served(ours)


@pytest.mark.parametrize("build", CUDA_BUILDS)
def test_a_soak_of_20000_tokens_has_the_same_bits_whatever_the_cache_holds(llama, tiny, build):
    ours = llama(build, tiny["plain"], ["run 1 500"] * 40, FEW_SLOTS, cpu_moe=1, threads=4)
    assert_served(ours, 20_000 * TINY.layers)
    assert all(np.array_equal(logits, ours.logits[0]) for logits in ours.logits)
    assert error_of(ours.logits[0], llama(build, tiny["plain"], ["run 1 500"], None, cpu_moe=1).logits[0]) < 2.5e-2
    total = cache_of(ours)["total"]
    assert 0 < total["fetched"] < total["missing"] < total["active"]
    assert cache_of(ours)["wait"] == "spin"


@pytest.mark.parametrize("mmap", [1, 0])
def test_a_first_run_makes_room_for_the_compilers(llama, small, tmp_path, mmap):
    # NVRTC keeps its results in the driver's cache too.
    empty = {"FTGEN_CACHE": str(tmp_path / "cache"), "CUDA_CACHE_PATH": str(tmp_path / "driver")}
    ours, stock = both(llama, small, ["run 1 20", "peak"], variables=empty, mmap=mmap)
    assert_served(ours)
    assert ours.answers[-1] <= 1.1 * stock.answers[-1]


@pytest.mark.parametrize("shape", ["plain", "biased", "ungated"])
@pytest.mark.parametrize("build", CUDA_BUILDS)
def test_it_looks_ahead_with_the_graphs_routers_and_changes_no_bit(llama, tiny, build, shape):
    flags = [FEW_SLOTS, [*FEW_SLOTS, "--no-look-ahead"]]
    ours, plain = (llama(build, tiny[shape], ["run 1 200"], own, cpu_moe=1, threads=4) for own in flags)
    assert np.array_equal(ours.logits[0], plain.logits[0])
    ahead = cache_of(ours)["look_ahead"]
    # By chance, a quarter would be recalled.
    assert ahead["routers"] == TINY.layers and ahead["recalled"] > 0.4 * ahead["routed"] > 0, ahead


def test_two_cards_share_one_instance(llama, tiny):
    ours, _ = both(llama, tiny["plain"], ftgen=FEW_SLOTS, variables={"GGML_CUDA_DEVICES": "2"})
    assert_served(ours, STEPS)
    (instance,) = ours.report["instances"]
    assert [len(gpu["layers"]) for gpu in (instance["gpu"], *instance["other_gpus"])] == [2, 1]


def test_experts_on_disk(llama, tiny, tmp_path):
    ours, _ = both(llama, tiny["plain"], ftgen=[*FEW_SLOTS, "--host-bytes", "1M", "--packed-copy", tmp_path / "packed"])
    assert ours.report["steps"] >= STEPS and cache_of(ours)["total"]["fetched"] > 0
    assert ours.report["instances"][0]["disk"]["reads"] > 0


@pytest.mark.parametrize("build", CUDA_BUILDS)
def test_memcheck_is_clean(llama, tiny, build, tmp_path):
    # ggml-cuda and the runtime's trials both make calls that are meant to fail.
    sanitizer = ["compute-sanitizer", "--report-api-errors=no", "--error-exitcode=1", f"--log-file={tmp_path}/log"]
    assert_served(llama(build, tiny["biased"], ["run 100 1", "run 1 4", "run 3 2"], FEW_SLOTS, sanitizer, cpu_moe=1))
    assert "ERROR SUMMARY: 0 errors" in (tmp_path / "log").read_text()


def test_without_the_cache_a_long_batch_goes_to_ggmls_gpu_code_where_that_is_faster(llama, tiny):
    # This is the way of every GPU backend but CUDA. One thread is far slower than sending these few weights.
    ours, _ = both(llama, tiny["plain"], ["run 130 1", "run 300 3"], ["--backend", "cpu"], threads=1)
    # The last layer sees one token of each batch.
    assert (ours.report["steps"], ours.report["declined"]) == (TINY.layers + 3, [])
