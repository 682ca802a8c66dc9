"""llama-server with CUDA, in each of the ways that leave experts on the host, against itself without ftgen."""

import json
from dataclasses import replace
from itertools import takewhile
from subprocess import check_output

import numpy as np
import pytest
from conftest import CUDA_BUILDS, ENVIRONMENT, FTGEN, LARGE, TINY, assert_served, models, prefix_of
from server import serve

PROMPTS = [list(range(first, first + size)) for first, size in [(3, 2), (9, 20), (50, 300), (7, 5), (99, 70)]]


@pytest.fixture
def model(tmp_path):
    return models.write(tmp_path / "model.gguf", TINY, with_words=True)


def both(model, *flags, build="cuda", **request):
    """The answers to all the prompts at once, with ftgen and without, and ftgen's report."""
    command, report = [prefix_of(build) / "lib/llama-server", "-m", model, *flags], model.with_suffix(".json")
    requests = [dict(prompt=prompt, n_predict=30, ignore_eos=True, **request) for prompt in PROMPTS]
    wrappers = [FTGEN, "exec", "--report", report, "--"], []
    ours, stock = (serve([*wrapper, *command], ENVIRONMENT, "completion", requests) for wrapper in wrappers)
    return ours, stock, json.loads(report.read_text())


def assert_same_probabilities(ours, stock):
    differences = []
    for answers in zip(ours, stock, strict=True):
        # Once a near tie has gone the other way, the two texts part.
        for got, want in zip(*(answer["completion_probabilities"] for answer in answers), strict=True):
            if got["id"] != want["id"]:
                break
            differences.append(abs(got["logprob"] - want["logprob"]))
    assert len(differences) >= 20 and np.median(differences) < 0.05, differences


@pytest.mark.parametrize(("flags", "layers"), [(["--cpu-moe"], TINY.layers), (["-ncmoe", "2"], 2)])
def test_it_gives_stocks_probabilities_for_several_prompts_at_once(model, flags, layers):
    ours, stock, report = both(model, *flags, "-np", "3", "-c", "1536", "-t", "4", n_probs=1)
    assert_same_probabilities(ours, stock)
    (gpu,) = (instance["gpu"] for instance in report["instances"])
    assert not report["declined"] and not report["notes"] and len(gpu["layers"]) == layers
    assert gpu["total"]["calls"] > 30 and sum(gpu["slots"]) == layers * TINY.experts


def test_a_draft_model_has_its_own_cache(model):
    draft = ["-md", model, "--spec-type", "draft-simple", "--cpu-moe-draft"]
    ours, stock, report = both(model, "--cpu-moe", *draft, return_tokens=True)
    texts = [zip(got["tokens"], want["tokens"], strict=True) for got, want in zip(ours, stock, strict=True)]
    assert sum(len(list(takewhile(lambda pair: pair[0] == pair[1], text))) for text in texts) >= 20
    # The draft is the model itself.
    drafted, accepted = (sum(answer["timings"][key] for answer in ours) for key in ("draft_n", "draft_n_accepted"))
    assert accepted > 0.7 * drafted > 0
    caches = [instance["gpu"] for instance in report["instances"]]
    assert not report["declined"] and len(caches) == 2
    assert all(gpu["total"]["calls"] > 20 and sum(gpu["slots"]) > 0 for gpu in caches)


@pytest.fixture(scope="module")
def too_large(request):
    """The large model, and a card that has room for about half of it. These tests need the card to themselves."""
    prefix_of("cuda")
    import torch

    # CUDA and llama.cpp's margin take 1.6 GiB of what is left.
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - (2800 << 20), dtype=torch.uint8, device="cuda")
    yield request.getfixturevalue("large")
    del ballast
    torch.cuda.empty_cache()


def host_waits(report):
    (gpu,) = (instance["gpu"] for instance in report["instances"] if instance["gpu"])
    is_said = any("take turns" in note for note in report["notes"])
    assert gpu["wait"] == ("host" if is_said else "spin")
    return is_said


def assert_looks_ahead(gpu):
    # By chance, a sixteenth would be recalled.
    assert gpu["look_ahead"]["recalled"] > 0.3 * gpu["look_ahead"]["routed"] > 0, gpu


@pytest.mark.parametrize("flags", [["--no-kv-offload"], ["-ngl", "5"]])
@pytest.mark.parametrize("build", CUDA_BUILDS)
def test_on_llama_cpps_busy_threads_the_cache_learns_and_looks_ahead(too_large, build, flags):
    ours, stock, report = both(too_large, "--cpu-moe", "-c", "2048", *flags, build=build, n_probs=1)
    assert_same_probabilities(ours, stock)
    (gpu,) = (instance["gpu"] for instance in report["instances"] if instance["gpu"])
    assert report["steps"] > 30 and not report["declined"]
    assert host_waits(report)
    assert 0 < gpu["total"]["fetched"] < gpu["total"]["missing"] < gpu["total"]["active"], gpu
    assert_looks_ahead(gpu)


@pytest.mark.parametrize("build", CUDA_BUILDS)
def test_by_default_llama_cpp_fills_the_card_and_ftgen_serves_the_rest(too_large, build):
    ours, stock, report = both(too_large, build=build, n_probs=1)
    assert_same_probabilities(ours, stock)
    (gpu,) = (instance["gpu"] for instance in report["instances"])
    assert 0 < len(gpu["layers"]) < 6 and report["steps"] > 30
    assert not report["declined"] and not host_waits(report)
    assert_looks_ahead(gpu)


@pytest.mark.parametrize("mmap", [1, 0])
def test_with_compiled_kernels_the_peak_stays_within_a_tenth_of_stocks(llama, too_large, mmap):
    settings = {"cpu_moe": 1, "mmap": mmap}
    llama("cuda", too_large, ["run 1 1"], **settings)
    commands = ["run 300 1", "run 1 40", "peak"]
    ours, stock = (llama("cuda", too_large, commands, ftgen, **settings) for ftgen in ((), None))
    assert_served(ours)
    assert ours.answers[-1] <= 1.1 * stock.answers[-1]


@pytest.mark.parametrize("mmap", [1, 0])
def test_a_layer_that_goes_back_to_ggml_is_not_kept_twice(llama, too_large, large_lora, mmap):
    settings = {"cpu_moe": 1, "mmap": mmap}
    llama("cuda", too_large, ["run 1 1"], **settings)
    commands = ["run 1 20", f"lora {large_lora}", "run 300 1", "run 1 20", "peak"]
    ours, stock = (llama("cuda", too_large, commands, ftgen, **settings) for ftgen in ((), None))
    assert [len(instance["gpu"]["layers"]) for instance in ours.report["instances"]] == [6, 5]
    assert ours.answers[-1] <= 1.1 * stock.answers[-1]


def fitted(model, *flags):
    """The flags that `--fit` chooses with ftgen, and without."""
    command = [prefix_of("cuda") / "lib/llama-fit-params", "-m", model, *flags]
    return (check_output([*wrapper, *command], env=ENVIRONMENT, text=True) for wrapper in ([FTGEN, "exec", "--"], []))


@pytest.mark.parametrize("margin_mib", ["1024", "1150", "1280"])
def test_fit_divides_no_layer_and_changes_nothing_else(too_large, margin_mib):
    ours, stock = (flags.split("=CPU") for flags in fitted(too_large, "--fit-target", margin_mib))
    assert ours[0].endswith("exps") and not stock[0].endswith("exps")
    assert ours[0].split("ffn_")[0] == stock[0].split("ffn_")[0] and ours[1:] == stock[1:]


def test_fit_divides_a_layer_that_would_add_too_much_memory(too_large):
    margins = [["--load-mode", "none", "--fit-target", margin_mib] for margin_mib in ("1024", "1150", "1280")]
    placements = [(flags, *fitted(too_large, *flags)) for flags in margins]
    # Where no matrix fits on the card, dividing saves nothing.
    saving = [(flags, ours, stock) for flags, ours, stock in placements if "ffn_(gate|up|" not in stock]
    assert saving and all(ours == stock for _, ours, stock in saving)
    assert sum(ours.split("=CPU")[0].endswith("exps") for _, ours, _ in placements) == len(placements) - len(saving)
    ours, stock, report = both(too_large, *saving[0][0], n_probs=1)
    assert_same_probabilities(ours, stock)
    assert report["steps"] > 30 and len(report["declined"]) == 1 and host_waits(report)


@pytest.mark.usefixtures("too_large")
def test_fit_divides_no_layer_of_an_unmapped_model_that_has_many_on_the_host(tmp_path):
    model = models.write(tmp_path / "model.gguf", replace(LARGE, layers=32, experts=32), with_words=True)
    for margin_mib in "1024", "1055", "1085":
        ours, stock = fitted(model, "--load-mode", "none", "--fit-target", margin_mib)
        assert ours.split("=CPU")[0].endswith("exps") and not stock.split("=CPU")[0].endswith("exps")


def test_a_layer_that_the_user_divides_costs_no_context(model):
    ours, stock = fitted(model, "-ot", r"blk\.1\.ffn_(gate|up|down)=CPU")
    assert ours == stock


def test_a_card_that_is_full_to_the_brim_is_left_to_llama_cpp(too_large):
    ours, stock, report = both(too_large, "--fit-target", "400", n_probs=1)
    assert_same_probabilities(ours, stock)
    assert report["steps"] > 30 and [instance["gpu"] for instance in report["instances"]] == [None]
    assert any("do not use the GPU" in note for note in report["notes"])
