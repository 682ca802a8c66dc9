"""The plug-in on the CPU, against the same llama.cpp without it."""

import fcntl
import json
import resource
import shutil
import subprocess
import sys
import threading
import time
from dataclasses import replace

import gguf
import numpy as np
import pytest
from conftest import (
    ENVIRONMENT,
    FTGEN,
    RUNS,
    SHAPES,
    TINY,
    Kind,
    assert_like_stock,
    assert_served,
    driver,
    error_of,
    models,
    prefix_of,
)
from server import serve

# ggml 1.0 with loaded backends, the same without OpenMP, and 0.12 and 0.9 with linked ones.
BUILDS = ["source", "source-without-openmp", "9222", "7880"]
# Every graph has a block for each layer.
STEPS = TINY.layers * (4 + 24 + 8)


@pytest.mark.parametrize("mmap", [1, 0])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("build", BUILDS)
def test_logits_match_stock(llama, tiny, build, shape, mmap):
    if (build, shape) == ("7880", "scaled"):
        pytest.skip("this llama.cpp has no scales for experts")
    settings = dict(mmap=mmap, warm_up=1, ubatch=64, threads=1, batch_threads=2)
    ours = llama(build, tiny[shape], **settings)
    assert_served(ours, STEPS)
    assert_like_stock(ours, llama(build, tiny[shape], ftgen=None, **settings))
    assert ours.errors.count("ftgen: ") == 1 and "ftgen: serves the experts of 3 layers" in ours.errors


def test_a_program_without_a_pool_starts_no_more_threads_than_stock(llama, tiny):
    commands = ["run 100 1", "started", "run 1 24", "started", "reload", "context", "run 3 8"]
    settings = dict(pool=0, threads=2, batch_threads=3)
    ours, stock = (llama("source-without-openmp", tiny["plain"], commands, ftgen, **settings) for ftgen in ((), None))
    assert_served(ours)
    assert error_of(ours.logits[1], stock.logits[1]) < 2.5e-2
    assert ours.answers[3] - ours.answers[1] <= stock.answers[3] - stock.answers[1]


def test_a_recorded_trace_is_replayed(llama, tiny, tmp_path):
    trace = tmp_path / "trace.safetensors"
    llama("9222", tiny["plain"], ["run 20 1", "run 1 5"], ["--trace", trace])
    replay = [FTGEN, "bench", "cache", "--trace", trace, "--slots", "8", "--json"]
    report = json.loads(subprocess.run(replay, env=ENVIRONMENT, capture_output=True, check=True).stdout)
    assert (report["tokens"], report["layers"], report["experts"]) == (25, TINY.layers, TINY.experts)


def test_experts_that_do_not_fit_stay_on_disk_with_no_budget_given(llama, tiny, tmp_path):
    meminfo, folder = tmp_path / "meminfo", tmp_path / "copies"
    meminfo.write_text("MemAvailable: 4000 kB\n")
    # Only the command sees this machine as so small.
    small_machine = ["unshare", "-rm", "sh", "-c", 'mount --bind "$0" /proc/meminfo && exec "$@"', meminfo]
    if subprocess.run([*small_machine, "true"]).returncode:
        pytest.skip("this machine allows no private mounts")
    unasked = llama("9222", tiny["plain"], wrapper=small_machine)
    assert "--packed-copy" in unasked.errors and unasked.report["steps"] == 0
    ours = llama("9222", tiny["plain"], ftgen=["--packed-copy", folder], wrapper=small_machine)
    assert_served(ours, STEPS)
    assert_like_stock(ours, llama("9222", tiny["plain"]), 0)
    (instance,) = ours.report["instances"]
    assert "the others on disk" in ours.errors and instance["disk"]["reads"] > 0
    assert instance["host_bytes"] <= 3000 << 10


@pytest.mark.parametrize("shape", ["plain", "biased"])
def test_experts_stay_on_disk_once_the_user_names_a_folder(llama, tiny, tmp_path, shape):
    model, folder = shutil.copy(tiny[shape], tmp_path / "model é.gguf"), tmp_path / "copies"
    bounded = ["--host-bytes", "1M"]
    unasked = llama("9222", model, ftgen=bounded)
    assert "--packed-copy" in unasked.errors and unasked.report["steps"] == 0 and not folder.exists()
    assert_like_stock(unasked, llama("9222", model, ftgen=None), 0)

    bounded += ["--packed-copy", folder]
    assert "maps the model" in llama("9222", model, ftgen=bounded, mmap=0).errors
    whole = llama("9222", model)
    for writes in True, False:
        ours = llama("9222", model, ftgen=bounded)
        assert_served(ours, STEPS)
        assert_like_stock(ours, whole, 0)
        assert ("ftgen: writes" in ours.errors) == writes and "the others on disk" in ours.errors
        assert ours.report["instances"][0]["disk"]["reads"] > 0 and ours.report["instances"][0]["host_bytes"] <= 1 << 20

    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(model, "r+").tensors}
    tensors["blk.0.ffn_up_exps.weight"][:] = tensors["blk.0.ffn_gate_exps.weight"]
    tensors["blk.0.ffn_up_exps.weight"].flush()
    changed = llama("9222", model, ftgen=bounded)
    assert error_of(changed.logits[1], whole.logits[1]) > 0.01, "the change matters"
    assert_like_stock(changed, llama("9222", model), 0)


def test_an_unknown_ggml_is_declined_and_carries_on(llama, tiny):
    ours = llama("6191", tiny["plain"])
    assert_like_stock(ours, llama("6191", tiny["plain"], ftgen=None), 0)
    assert "ftgen: stays out" in ours.errors and "without using ftgen" in ours.errors


def test_the_plain_variable_suffices_where_backends_are_loaded(llama, tiny):
    plug_in = {"GGML_BACKEND_PATH": str(FTGEN.with_name("libftgen_ggml.so"))}
    ours = llama("source", tiny["plain"], ftgen=None, variables=plug_in)
    assert "ftgen: serves" in ours.errors
    assert_like_stock(ours, llama("source", tiny["plain"]), 0)


@pytest.mark.parametrize("mmap", [1, 0])
@pytest.mark.parametrize("build", BUILDS)
def test_a_lora_that_comes_late_runs_on_ggml(llama, tiny, build, mmap):
    commands = ["run 1 24", f"lora {tiny['lora']}", *RUNS]
    ours, stock = (llama(build, tiny["plain"], commands, ftgen, mmap=mmap) for ftgen in ((), None))
    assert error_of(stock.logits[2], stock.logits[0]) > 0.1, "the adapter matters"
    assert_like_stock(ours, stock)
    assert [layer["layer"] for layer in ours.report["declined"]] == [0]
    assert ours.errors.count("leaves experts to ggml") == 1 and ours.report["steps"] == 3 * 24 + STEPS * 2 // 3


@pytest.mark.parametrize("mmap", [1, 0])
@pytest.mark.parametrize("build", BUILDS)
def test_a_callback_gets_ggmls_own_results(llama, tiny, build, mmap):
    ours = llama(build, tiny["biased"], callback=1, mmap=mmap)
    assert_like_stock(ours, llama(build, tiny["biased"], ftgen=None, callback=1, mmap=mmap))
    assert ours.report["steps"] == 0 and len(ours.report["declined"]) == TINY.layers
    assert "callback" in ours.errors


@pytest.mark.parametrize(("shape", "mmap"), [("plain", 1), ("biased", 1), ("biased", 0)])
@pytest.mark.parametrize("build", BUILDS)
def test_declined_layers_get_ggmls_repacked_kernels(llama, tiny, build, shape, mmap):
    """Those round in another order than its plain ones, so only they give stock's bits."""
    commands = [*RUNS, "reload", "context", "run 1 8"]
    ours, stock = (llama(build, tiny[shape], commands, ftgen, callback=1, mmap=mmap) for ftgen in ((), None))
    assert all(np.array_equal(got, want) for got, want in zip(ours.logits, stock.logits, strict=True))


def test_loading_leaves_the_programs_file_locks_alone(tiny, tmp_path):
    locking = "import fcntl, os, sys; own = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT)"
    locking += "; fcntl.lockf(own, fcntl.LOCK_EX); os.set_inheritable(own, True); os.execv(sys.argv[2], sys.argv[2:])"
    wrapper = [FTGEN, "exec", "--", sys.executable, "-c", locking, tmp_path / "database"]
    process = driver.Driver(driver.build(prefix_of("9222")), tiny["plain"], {"mmap": 0}, wrapper, ENVIRONMENT)
    process.ask("run 1 1 1")
    with (tmp_path / "database").open("w") as other, pytest.raises(BlockingIOError):
        fcntl.lockf(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
    process.close()


def test_weights_that_were_repacked_can_still_be_read(llama, tiny):
    commands = ["run 1 4", "weights", "run 1 4"]
    allocated, mapped = (llama("source", tiny["biased"], commands, callback=1, mmap=mmap) for mmap in (0, 1))
    assert allocated.answers[1] == mapped.answers[1]
    assert np.array_equal(*allocated.logits)


@pytest.mark.parametrize("mmap", [1, 0])
def test_a_layer_that_cannot_be_packed_keeps_its_weights(llama, tiny, tmp_path, mmap):
    damaged = shutil.copy(tiny["biased"], tmp_path / "damaged.gguf")
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(damaged, "r+").tensors}
    # A scale that is no number, which ftgen refuses, in an expert that is never routed to.
    tensors["blk.1.ffn_up_exps.weight"][9, 0, 0] = 255
    tensors["blk.1.ffn_gate_inp.bias"][9] = -1e4
    ours = llama("source", damaged, mmap=mmap)
    assert_like_stock(ours, llama("source", damaged, ftgen=None, mmap=mmap))
    assert [layer["layer"] for layer in ours.report["declined"]] == [1] and ours.report["steps"] == STEPS * 2 // 3


@pytest.mark.parametrize("mmap", [1, 0])
@pytest.mark.parametrize("build", BUILDS)
def test_contexts_share_a_model_that_can_be_loaded_again(llama, tiny, build, mmap):
    commands = ["run 1 24", "context", "run 1 24", "reload", "context", "run 1 24"]
    ours = llama(build, tiny["plain"], commands, mmap=mmap, threads=1)
    alone, *pairs = (logits.ravel() for logits in ours.logits)
    assert all(np.array_equal(pair, np.tile(alone, 2)) for pair in pairs)
    assert_served(ours, 5 * 24 * TINY.layers)
    assert len(ours.report["instances"]) == 2


@pytest.mark.parametrize("mmap", [1, 0])
def test_the_peak_stays_within_a_tenth_of_stocks(llama, large, mmap):
    # This build does not repack, which would double a mapped file, so it is stock llama.cpp at its leanest.
    ours, stock = (llama("9222", large, ["run 8 2", "peak"], ftgen, mmap=mmap) for ftgen in ((), None))
    assert_served(ours)
    assert ours.answers[1] <= 1.1 * stock.answers[1]


@pytest.mark.parametrize("mmap", [1, 0])
def test_a_first_run_makes_room_for_the_compiler(llama, small, tmp_path, mmap):
    commands, empty = ["run 8 2", "peak"], {"FTGEN_CACHE": str(tmp_path / "cache")}
    first, second = (llama("9222", small, commands, variables=empty, mmap=mmap) for _ in range(2))
    assert_served(first)
    assert np.array_equal(first.logits[0], second.logits[0])
    assert first.answers[1] <= 1.1 * llama("9222", small, commands, None, mmap=mmap).answers[1]


def test_a_file_that_changes_while_the_kernels_are_compiled_gives_no_answer(llama, tmp_path):
    model, cache = models.write(tmp_path / "model.gguf", TINY), tmp_path / "cache"
    experts = next(tensor for tensor in gguf.GGUFReader(model, "r+").tensors if "_exps" in tensor.name)

    def change_after_the_first_kernel():
        while not any(cache.glob("kernels/*")):
            time.sleep(0.005)
        experts.data.flat[100] ^= 1

    threading.Thread(target=change_after_the_first_kernel, daemon=True).start()
    with pytest.raises(RuntimeError, match="file has changed"):
        llama("9222", model, ["run 8 1"], variables={"FTGEN_CACHE": str(cache)}, mmap=0)


@pytest.mark.parametrize("mmap", [1, 0])
def test_a_layer_that_goes_back_to_ggml_is_not_kept_twice(llama, large, large_lora, mmap):
    # The prompt reaches every expert.
    commands = ["run 8 1", f"lora {large_lora}", "run 200 1", "peak"]
    ours, stock = (llama("9222", large, commands, ftgen, mmap=mmap) for ftgen in ((), None))
    assert "experts of 6 layers" in ours.errors and "experts of 5 layers" in ours.errors
    assert_like_stock(ours, stock)
    assert ours.answers[-1] <= 1.1 * stock.answers[-1]


def test_the_type_that_would_grow_stays_with_ggml(llama, tmp_path):
    def both(kind):
        model = models.write(tmp_path / f"{kind.name}.gguf", replace(TINY, expert_kinds=(kind,) * 3))
        return (llama("9222", model, ftgen=ftgen, mmap=0) for ftgen in ((), None))

    ours, stock = both(Kind.TQ1_0)
    assert_like_stock(ours, stock, 0)
    assert ours.report["steps"] == 0 and "tq1_0 would take more memory" in ours.errors
    ours, stock = both(Kind.TQ2_0)
    assert_like_stock(ours, stock)
    assert_served(ours, STEPS)


@pytest.mark.parametrize("build", BUILDS)
def test_a_model_that_is_not_mapped_is_read_straight_into_place(llama, large, build):
    ours = llama(build, large, ["peak"], mmap=0)
    smallest_experts = min(tensor.n_bytes for tensor in gguf.GGUFReader(large).tensors if "_exps" in tensor.name)
    assert ours.answers[0] < large.stat().st_size + smallest_experts


@pytest.mark.parametrize("mmap", [1, 0])
@pytest.mark.parametrize("build", BUILDS)
def test_mlock_keeps_one_copy_of_the_experts_and_locks_it(llama, tiny, build, mmap):
    if 0 <= resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] < 1.05 * tiny["plain"].stat().st_size:
        pytest.skip("this user may not lock the model")
    ours = llama(build, tiny["plain"], ["locked", *RUNS, "locked"], mmap=mmap, mlock=1)
    assert_served(ours)
    assert_like_stock(ours, llama(build, tiny["plain"], ftgen=None, mmap=mmap, mlock=1))
    before, *_, after = ours.answers
    assert before > ours.report["instances"][0]["host_bytes"] and after == pytest.approx(before, rel=0.05)
    assert "twice" not in ours.errors


@pytest.mark.slow
def test_repacking_a_model_that_is_not_mapped_keeps_one_copy(llama, large):
    ours, stock = (llama("source", large, ["run 8 2", "peak"], ftgen, mmap=0, callback=1) for ftgen in ((), None))
    assert np.array_equal(ours.logits[0], stock.logits[0])
    assert ours.answers[1] <= 1.1 * stock.answers[1]


def test_the_servers_router_swaps_a_whole_model_and_a_split_one(tmp_path):
    tools, folder = prefix_of("9222") / "bin", tmp_path / "models"
    (folder / "split").mkdir(parents=True)
    whole = models.write(folder / "whole.gguf", TINY, with_words=True)
    subprocess.run([tools / "llama-gguf-split", "--split-max-tensors", "7", whole, folder / "split/split"], check=True)
    command = [tools / "llama-server", "--offline", "--models-dir", folder, "--models-max", "1", "-c", "512"]
    request = dict(prompt=list(range(9, 29)), n_predict=20, ignore_eos=True, n_probs=1)
    requests = [request | dict(model=name) for name in ("whole", "split", "whole")]

    def first_tokens(*wrapper):
        answers = serve([*wrapper, *command], ENVIRONMENT | {"HOME": str(tmp_path)}, "completion", requests, at_once=1)
        return [answer["completion_probabilities"][0]["logprob"] for answer in answers]

    assert first_tokens(FTGEN, "exec", "--report", tmp_path / "report", "--") == pytest.approx(first_tokens(), abs=0.1)
    report = json.loads((tmp_path / "report").read_text())
    assert not report["declined"] and len(report["instances"]) == 3 and report["steps"] >= 60 * TINY.layers
