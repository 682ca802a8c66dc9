"""`ftgen.hf.load` on random models, against transformers alone."""

import dataclasses
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import ftgen
import pytest
import torch
import transformers
from conftest import relative_error, save_model
from safetensors.torch import load_file, save_file

FAMILIES = {
    "granitemoe": dict(intermediate_size=96, num_local_experts=8, num_experts_per_tok=2),
    "qwen3_moe": dict(moe_intermediate_size=96, num_experts=8, num_experts_per_tok=2, mlp_only_layers=[0]),
    "mixtral": dict(intermediate_size=96, num_local_experts=4),
    "gpt_oss": dict(intermediate_size=96, num_local_experts=8, head_dim=32),
    "llama4_text": dict(intermediate_size=96, intermediate_size_mlp=64, num_local_experts=4, head_dim=32),
}
PROMPT = torch.arange(3, 250, 5)[None]


def median_error(model, folder):
    """Per token, since a rounding can flip a near tie in a router."""
    own = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        got, want = model(PROMPT.to(model.device)).logits[0], own(PROMPT).logits[0]
    return torch.tensor([relative_error(*pair) for pair in zip(got, want, strict=True)]).median()


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_and_torch_holds_no_experts(family, tmp_path):
    save_model(tmp_path, family, **FAMILIES[family])
    model = ftgen.hf.load(tmp_path, backend="cpu", precision="precise", dtype=torch.float32)
    assert not [name for name in model.state_dict() if ".experts." in name]
    assert median_error(model, tmp_path) < 1e-2


def test_experts_of_another_model_are_refused(tiny, tmp_path):
    save_model(tmp_path, "granitemoe", **{**FAMILIES["granitemoe"], "intermediate_size": 64})
    with pytest.raises(ftgen.Error, match="another model"):
        ftgen.hf.load(tiny, gguf=tmp_path, backend="cpu")


MULTIMODAL = ["qwen3_vl_moe", "qwen3_omni_moe_thinker", "glm5_next", "minimax_m3_vl", "kimi_k25", "diffusion_gemma"]
MULTIMODAL += ["deepseek_ocr2", "dots3_note", "inkling2"]
ONE_LAYER = dict(num_hidden_layers=1, hidden_size=96, intermediate_size=64)
# The towers that would else keep their full sizes. That of dots3 has experts of its own, which stay with torch.
TOWERS = {
    ("qwen3_omni_moe_thinker", "audio_config"): dict(encoder_layers=1, d_model=80, encoder_ffn_dim=64),
    ("inkling_mm_model", "vision_config"): dict(patch_size=4, num_hidden_layers=4, text_hidden_size=96),
    ("deepseek_ocr2", "vision_config"): dict(
        sam_config=dict(num_hidden_layers=1, hidden_size=48, mlp_dim=64), encoder_config=ONE_LAYER | dict(vocab_size=64)
    ),
    ("dots3_note", "audio_config"): dict(num_hidden_layers=1, downsample_hidden_size=8, adapter_out_dim=96),
    ("dots3_note", "vision_config"): ONE_LAYER
    | dict(mlp_layer_types=["sparse"], num_local_experts=4, per_layer_config={}, adapter_in_dim=96, adapter_out_dim=96),
}
WITH_ATTENTION = dict(layer_types=["linear_attention", "full_attention"] * 2)
# Without these, transformers cannot run the tiny model, with or without ftgen.
TO_RUN = {
    **dict.fromkeys(["granitemoehybrid", "bailing_hybrid", "kimi_linear"], WITH_ATTENTION),
    **dict.fromkeys(["inkling2", "inkling2_loop"], dict(unpadded_vocab_size=60)),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1),
    "step3p7": dict(sliding_window=16),
    "qwen4_exp": WITH_ATTENTION
    | dict(indexer_n_heads=2, indexer_kv_heads=1, indexer_head_dim=256, indexer_budget=64, indexer_compress_ratio=4),
    "glm4v_moe": dict(head_dim=128),
    "mimo_v2_flash": dict(num_key_value_heads=1),
}
QUICK_FAMILIES = [*MULTIMODAL, "longcat_flash", "zaya"]


@pytest.mark.parametrize("family", QUICK_FAMILIES)
def test_multimodal_and_skipping_families_load(family, families, tmp_path):
    assert_family_loads(family, families, tmp_path)


@pytest.mark.slow
def test_every_other_family_loads(families, subtests, tmp_path):
    for family in sorted(families.FAMILIES.keys() - QUICK_FAMILIES):
        with subtests.test(family):
            assert_family_loads(family, families, tmp_path / family)


def assert_family_loads(family, families, folder):
    config = families.tiny_config(family, families.FAMILIES[family][0] | TO_RUN.get(family, {}))
    if family == "longcat_flash":
        config.zero_expert_num, config.head_dim = 2, config.qk_rope_head_dim
    for (owner, tower), sizes in TOWERS.items():
        if owner == family:
            setattr(config, tower, type(getattr(config, tower))(**sizes))
    kind = families.model_class(config)
    kind._from_config(config).save_pretrained(folder)
    model, own = ftgen.hf.load(folder, backend="cpu", precision="precise"), kind.from_pretrained(folder)

    @torch.no_grad()
    def logits(model):
        # DiffusionGemma starts from random tokens.
        torch.manual_seed(0)
        return model(PROMPT % 60).logits

    assert relative_error(logits(model), logits(own)) < 1e-3 and model.ftgen_experts.report()["steps"] > 0


def test_two_stacks_with_experts_of_their_own_are_refused(families, tmp_path):
    config = families.tiny_config("diffusion_gemma", {})
    config.tie_word_embeddings = False
    families.model_class(config)._from_config(config).save_pretrained(tmp_path)
    with pytest.raises(ftgen.Error, match="two stacks"):
        ftgen.hf.load(tmp_path, backend="cpu")


def test_an_auto_class_is_refused_as_the_models_class(tiny):
    with pytest.raises(ftgen.InputError, match="one model's own class"):
        ftgen.hf.load(tiny, model_class=transformers.AutoModelForCausalLM)


def test_a_static_cache_compiles_to_one_graph_with_the_same_tokens(tiny):
    model = ftgen.hf.load(tiny, device_map="cpu")
    settings = dict(max_new_tokens=6, min_new_tokens=6, do_sample=False)
    plain = model.generate(PROMPT, **settings)
    compiling = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    compiling._compile_all_devices = True
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    assert torch.equal(
        model.generate(PROMPT, cache_implementation="static", compile_config=compiling, **settings), plain
    )
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def test_saving_is_refused_and_writes_nothing(tiny, tmp_path):
    model = ftgen.hf.load(tiny, backend="cpu")
    for part in (model, model.model):
        with pytest.raises(ftgen.Error, match="cannot be saved"):
            part.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_scales_that_transformers_would_drop_are_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    tensors, stem = load_file(folder / "model.safetensors"), "model.layers.0.self_attn.q_proj.weight"
    tensors |= {stem: (64 * tensors[stem]).to(torch.float8_e4m3fn), f"{stem}_scale": torch.tensor(1 / 64)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ftgen.Error, match="q_proj.weight_scale"):
        ftgen.hf.load(folder, backend="cpu")


def test_shards_of_experts_are_not_needed_beside_a_file_of_them(tiny, tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(tiny).save_pretrained(tmp_path, max_shard_size="100KB")
    shards = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    unneeded = set(shards.values()) - {shard for name, shard in shards.items() if "_linear." not in name}
    assert unneeded
    for shard in unneeded:
        (tmp_path / shard).unlink()
    model = ftgen.hf.load(tmp_path, gguf=tiny, backend="cpu", precision="precise", dtype=torch.float32)
    assert median_error(model, tiny) < 1e-2


def test_an_adapter_of_the_experts_is_refused_on_every_way_in(tiny, tmp_path):
    import peft

    def save_adapter(name, **targets):
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **targets)
        peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tiny), config).save_pretrained(
            tmp_path / name
        )
        return tmp_path / name

    def load():
        return ftgen.hf.load(tiny, backend="cpu")

    of_experts = save_adapter("experts", target_parameters=["experts.down_proj"])
    beside = shutil.copytree(tiny, tmp_path / "model")
    shutil.copytree(of_experts, beside, dirs_exist_ok=True)
    ways = [lambda: load().load_adapter(of_experts), lambda: peft.PeftModel.from_pretrained(load(), of_experts)]
    for way in [*ways, lambda: ftgen.hf.load(beside, backend="cpu")]:
        with pytest.raises(ftgen.Error, match="adapter changes the routed experts"):
            way()
    model = load()
    before = model(PROMPT).logits
    model.load_adapter(str(save_adapter("attention")))
    assert relative_error(model(PROMPT).logits, before) > 0.01


def test_a_gguf_file_loads_whole_or_says_what_to_pass(tmp_path):
    sys.path.append(str(Path(__file__).parents[3] / "benches/llama_cpp"))
    import models
    from gguf import GGMLQuantizationType as Kind

    # transformers does not read the experts' width from the file, and assumes 768.
    shape = models.Geometry("qwen3moe", 2, 256, 768, 8, 2, 4, 2, 64, 512, Kind.Q8_0, models.Q4_K_M)
    file = models.write(tmp_path / "model.gguf", shape)
    model = ftgen.hf.load(file, backend="cpu", precision="precise", dtype=torch.float32)
    own = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, dtype=torch.float32)
    with torch.no_grad():
        assert relative_error(model(PROMPT).logits, own(PROMPT).logits) < 2e-2
    narrow = models.write(tmp_path / "narrow.gguf", dataclasses.replace(shape, width=256))
    assert ftgen.hf.load(narrow, backend="cpu").ftgen_experts.layers[0].intermediate == 256
    file.write_bytes(file.read_bytes().replace(b"qwen3moe", b"novelmoe"))
    with pytest.raises(ftgen.Error, match="gguf="):
        ftgen.hf.load(file, backend="cpu")


@pytest.fixture(scope="module")
def granite_like(tmp_path_factory):
    shape = dict(hidden_size=1024, intermediate_size=512, num_local_experts=32, num_experts_per_tok=8)
    return save_model(tmp_path_factory.mktemp("granite"), "granitemoe", initializer_range=0.03, **shape)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cpu", "gpu", "offload", "hybrid"])
def test_logits_match_on_every_backend(granite_like, backend):
    slots = 16 if backend in ("offload", "hybrid") else None
    model = ftgen.hf.load(granite_like, backend=backend, slots=slots, precision="precise", dtype=torch.float32)
    assert model.device.type == ("cpu" if backend == "cpu" else "cuda")
    assert median_error(model, granite_like) < 1e-2


@pytest.mark.gpu
def test_reproducible_tokens_do_not_depend_on_the_cache(granite_like, tmp_path):
    import gguf
    from quantized import write_experts

    own = transformers.AutoModelForCausalLM.from_pretrained(granite_like)
    file = write_experts(own, tmp_path / "experts.gguf", gguf.GGMLQuantizationType.Q4_K)
    runs = []
    for backend, slots in [("gpu", None), ("cpu", None), ("hybrid", 0), ("hybrid", 12), ("hybrid", 40), ("offload", 8)]:
        model = ftgen.hf.load(granite_like, gguf=file, device="cuda", backend=backend, slots=slots, reproducible=True)
        settings = dict(max_new_tokens=24, min_new_tokens=24, output_logits=True, return_dict_in_generate=True)
        runs.append(model.generate(PROMPT.cuda(), do_sample=False, **settings))
    for run in runs[1:]:
        assert torch.equal(run.sequences, runs[0].sequences)
        assert torch.equal(torch.cat(run.logits), torch.cat(runs[0].logits))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["gpu", "hybrid"])
def test_a_replayed_graph_gives_the_same_logits(granite_like, backend):
    model = ftgen.hf.load(granite_like, backend=backend, slots=16 if backend == "hybrid" else None, dtype=torch.float32)
    settings = dict(max_new_tokens=12, min_new_tokens=12, output_logits=True, return_dict_in_generate=True)
    plain = model.generate(PROMPT.cuda(), do_sample=False, **settings)
    torch.compiler.reset()
    before = model.ftgen_experts.report()["steps"]
    replayed = model.generate(PROMPT.cuda(), do_sample=False, cache_implementation="static", **settings)
    assert relative_error(torch.cat(replayed.logits), torch.cat(plain.logits)) < 1e-2
    assert model.ftgen_experts.report()["steps"] - before < before / 2  # a replay calls nothing


@pytest.mark.gpu
def test_it_looks_ahead_inside_a_replayed_graph_and_changes_no_bit(granite_like):
    settings = dict(max_new_tokens=40, min_new_tokens=40, output_logits=True, return_dict_in_generate=True)
    logits = []
    for look_ahead in (False, True):
        torch.compiler.reset()
        model = ftgen.hf.load(granite_like, backend="offload", slots=16, look_ahead=look_ahead, dtype=torch.float32)
        logits.append(model.generate(PROMPT.cuda(), do_sample=False, cache_implementation="static", **settings).logits)
    assert torch.equal(*map(torch.cat, logits))
    ahead = model.ftgen_experts.report()["gpu"]["look_ahead"]
    # By chance, a quarter would be recalled. The prompt alone routes to 32 experts at most.
    assert ahead["routers"] == 2 and ahead["routed"] > 32 and ahead["recalled"] > 0.35 * ahead["routed"], ahead


def test_each_layer_goes_to_the_gpu_of_its_block(tiny):
    """Stand-ins for the weights' devices, since no test has two GPUs."""
    from ftgen._transformers import expert_cards

    model = ftgen.hf.load(tiny, backend="cpu")
    for places, expected in [(["cpu", "cpu"], None), (["cuda:1", "cuda:0"], [1, 0]), (["cpu", "cuda:2"], [2, 2])]:
        for layer, place in zip(model.model.layers, places, strict=True):
            layer.block_sparse_moe.parameters = lambda place=place: [SimpleNamespace(device=torch.device(place))]
        assert expert_cards(model) == expected
