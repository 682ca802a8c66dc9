"""`ftgen.hf.load` on random models, against transformers alone."""

import ftgen
import pytest
import torch
import transformers
from conftest import relative_error, save_model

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
