"""FreeToken's and vLLM's own loaders and expert layers under `ftgen exec`, on the CPU, against transformers in f32."""

import json
import os
import subprocess
import sys
from pathlib import Path

import gpt_oss
import pytest
import torch
import transformers

HERE = Path(__file__).parent
FTGEN = os.environ.get("FTGEN_BIN", HERE.parents[1] / "target/debug/ftgen")
HIDDEN, EXPERTS, TOP_K, TOKENS = 256, 8, 2, 24
FAMILIES = {
    "qwen3_moe": dict(num_experts=EXPERTS, moe_intermediate_size=128, norm_topk_prob=True),
    "gpt_oss": dict(num_local_experts=EXPERTS, swiglu_limit=2.0),
    # The first scales the routed sum, the second weights the experts' input, and both have a shared expert.
    "deepseek_v3": dict(
        n_routed_experts=EXPERTS,
        moe_intermediate_size=128,
        first_k_dense_replace=0,
        n_group=2,
        topk_group=1,
        num_key_value_heads=4,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
    ),
    "llama4_text": dict(num_local_experts=EXPERTS, num_experts_per_tok=1, intermediate_size_mlp=128),
    # vLLM runs this one through its transformers backend.
    "qwen2_moe": dict(num_experts=EXPERTS, moe_intermediate_size=128, shared_expert_intermediate_size=128),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {}
    for family, settings in FAMILIES.items():
        torch.manual_seed(0)
        sizes = dict(vocab_size=256, hidden_size=HIDDEN, intermediate_size=128, num_hidden_layers=2, head_dim=64)
        sizes |= dict(num_attention_heads=4, num_key_value_heads=2, num_experts_per_tok=TOP_K, initializer_range=0.08)
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(family, **sizes | settings), experts_implementation="eager"
        ).requires_grad_(False)
        for name, parameter in model.named_parameters():
            if name.endswith("proj_bias"):
                parameter.normal_()
        folder = tmp_path_factory.mktemp(family)
        model.bfloat16().save_pretrained(folder)
        made[family] = folder, model.float()
    folder = tmp_path_factory.mktemp("mxfp4")
    return made | {"gpt_oss in MXFP4": (folder, gpt_oss.save(folder, **sizes, **FAMILIES["gpt_oss"]))}


@pytest.fixture
def run(tmp_path):
    def run(script, folder, given, *arguments, flags=("--backend", "cpu"), path=()):
        torch.save(given, tmp_path / "input")
        wrapper = [] if flags is None else [FTGEN, "exec", "--report", tmp_path / "report", *flags, "--"]
        command = [*wrapper, sys.executable, HERE / script, folder, tmp_path / "input", tmp_path / "output", *arguments]
        packages = os.pathsep.join(map(str, [*path, os.environ["PYTHONPATH"], os.environ["FTGEN_ENGINES"]]))
        variables = {"HOME": str(tmp_path), "PYTHONPATH": packages, "HF_HUB_OFFLINE": "1"}
        variables |= {name: os.environ[name] for name in ("PATH", "FTGEN_CACHE", "FTGEN_LLVM") if name in os.environ}
        variables |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
        result.output = torch.load(tmp_path / "output") if result.returncode == 0 else None
        result.report = json.loads((tmp_path / "report").read_text()) if wrapper else None
        return result

    return run


def errors(got, want):
    return (got.float() - want).norm(dim=-1) / want.norm(dim=-1)


def inputs():
    generator = torch.Generator().manual_seed(1)
    weights, ids = torch.rand(TOKENS, EXPERTS, generator=generator).topk(TOP_K)
    return torch.randn(TOKENS, HIDDEN, generator=generator).bfloat16(), ids.int(), weights


@pytest.mark.parametrize(
    ("family", "settings", "ranks"),
    [
        ("gpt_oss in MXFP4", {"enable_expert_parallel": True}, 2),
        pytest.param("gpt_oss", {"enable_expert_parallel": True}, 2, marks=pytest.mark.slow),
        pytest.param("gpt_oss", {}, 1, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", {}, 2, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", {"data_parallel_size": 2}, 2, marks=pytest.mark.slow),
        pytest.param(
            "deepseek_v3", {"data_parallel_size": 2, "enable_expert_parallel": True}, 2, marks=pytest.mark.slow
        ),
        pytest.param("qwen2_moe", {}, 2, marks=pytest.mark.slow),
        pytest.param("deepseek_v3", {}, 1, marks=pytest.mark.slow),
        pytest.param("llama4_text", {}, 1, marks=pytest.mark.slow),
    ],
)
def test_vllm_holds_no_expert_and_its_blocks_are_right(run, models, family, settings, ranks):
    (folder, reference), x = models[family], inputs()[0]
    result = run("vllm_blocks.py", folder, x, json.dumps(settings), str(ranks), flags=[])
    assert result.returncode == 0, result.stderr
    assert not [name for name in result.output["parameters"] if "w13" in name or "w2" in name]
    assert (result.report["steps"], len(result.report["instances"])) == (2 * ranks, ranks)
    stock_key, own_key = result.output["cache_keys"]
    assert stock_key != own_key, "a model that was compiled with ftgen would be loaded without it, and the reverse"
    # vLLM may take 92% of a card of 100 GiB, whatever others have taken.
    crowded, half, empty = (size / 2**30 for size in result.output["left"])
    assert 2 < crowded == half < 2.5 and empty - half == pytest.approx(8)
    for got, layer in zip(result.output["blocks"], reference.model.layers, strict=True):
        want = (layer.feed_forward if family == "llama4_text" else layer.mlp)(x.float()[None])
        # A router in bf16 may choose another expert for a token or two.
        assert errors(got.view_as(x), (want[0] if isinstance(want, tuple) else want).view_as(x)).quantile(0.8) < 1.5e-2


@pytest.mark.slow
def test_vllm_keeps_its_experts_under_settings_that_ftgen_cannot_honour(run, models):
    exchange = {"data_parallel_size": 2, "enable_expert_parallel": True, "all2all_backend": "deepep_low_latency"}
    cases = {
        "LoRA": ({"enable_lora": True}, {}),
        "--all2all-backend": (exchange, {}),
        "--weight-transfer-config": ({"weight_transfer_config": {"backend": "ipc"}}, {}),
        "VLLM_BATCH_INVARIANT": ({}, {"VLLM_BATCH_INVARIANT": "1"}),
        "shared experts": ({}, {"VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS": "1"}),
    }
    result = run("vllm_settings.py", models["qwen3_moe"][0], [({}, {}), *cases.values()])
    assert result.returncode == 0, result.stderr
    assert result.output == [True] + [False] * len(cases)
    for words, declined in zip(cases, result.report["declined"], strict=True):
        assert words in declined["reason"]


@pytest.mark.parametrize("settings", [{"moe_cache_auto": True}, {"moe_cache_rate": 0.5}])
def test_freetoken_holds_no_expert_and_its_layers_are_right(run, models, settings):
    (folder, reference), (x, ids, weights) = models["qwen3_moe"], inputs()
    result = run("freetoken_blocks.py", folder, (x, ids, weights), json.dumps(settings))
    assert result.returncode == 0, result.stderr
    assert not [name for name in result.output["parameters"] if "experts" in name]
    assert result.report["steps"] == 4
    for outputs in result.output["outputs"]:
        for got, layer in zip(outputs, reference.model.layers, strict=True):
            assert errors(got, layer.mlp.experts(x.float(), ids.long(), weights)).max() < 6e-3


def test_freetoken_keeps_experts_that_are_not_the_checkpoints(run, models):
    settings = json.dumps({"hf_overrides": {"hidden_act": "gelu"}})
    report = run("freetoken_blocks.py", models["qwen3_moe"][0], inputs(), settings).report
    assert (report["steps"], report["declined"][0]["reason"]) == (0, "--hf-overrides may change the experts")


@pytest.mark.parametrize(
    ("engine", "code"),
    [
        ("vllm", "from ftgen._engines.vllm import register; register(); assert 'vllm' not in sys.modules"),
        ("freetoken", "from freetoken.engine.engine import Engine as E; assert 'ftgen' not in str(vars(E).values())"),
    ],
)
def test_an_unknown_release_is_named_and_left_alone(run, tmp_path, engine, code):
    (tmp_path / f"{engine}-9.0.dist-info").mkdir()
    (tmp_path / f"{engine}-9.0.dist-info/METADATA").write_text(f"Name: {engine}\nVersion: 9.0\n")
    (tmp_path / "script.py").write_text(f"import shutil, sys\n{code}\nshutil.copy(*sys.argv[2:4])")
    result = run(tmp_path / "script.py", "", 0, path=[tmp_path])
    assert result.returncode == 0, result.stderr
    assert "not 9.0" in result.stderr and "not 9.0" in result.report["declined"][0]["reason"]


def test_vllms_plug_in_does_nothing_unless_asked(run, tmp_path):
    code = "from vllm.plugins import load_general_plugins\nload_general_plugins()\n"
    code += "assert 'ftgen._engines.vllm' in sys.modules and 'ftgen._engines.vllm_loader' not in sys.modules"
    (tmp_path / "script.py").write_text(f"import shutil, sys\n{code}\nshutil.copy(*sys.argv[2:4])")
    result = run(tmp_path / "script.py", "", 0, flags=None)
    assert result.returncode == 0, result.stderr
