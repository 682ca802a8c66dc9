"""A real model on the CPU. It downloads 2.7 GB once."""

import ftgen
import gguf
import pytest
import torch
import transformers
from quantized import write_experts

pytestmark = pytest.mark.download

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = (
    "A river begins as rain. Some of the water sinks into the ground, and the rest runs downhill in small streams that "
    "join one another until they are too wide to step across. As it flows, the river carries sand and mud from the "
    "hills to the sea, and over thousands of years it cuts a valley. People have always settled along its banks, "
    "because the soil there is rich and because a boat can carry far more than a cart. The first cities grew up beside "
    "the Nile, the Tigris and the Indus, where farmers learned to dig canals and to store grain for the dry season. "
    "Keeping count of that grain was one of the reasons why writing was invented. Later, rivers turned the wheels of "
    "mills, and today dams hold them back to make electricity. A dam also stops fish from swimming upstream to lay "
    "their eggs, so engineers now build ladders of shallow pools beside it. In spring, when the snow melts in the "
    "mountains, the water rises quickly, and towns that have forgotten the last flood are reminded of it. Scientists "
    "measure the depth and the speed of the current at many stations, and feed these numbers to computer models that "
    "predict how high the water will be on the following day. The forecasts are not perfect, but they give people time "
    "to move their animals and their furniture to higher ground."
)


def perplexity(model):
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        return float(model(tokens, labels=tokens).loss.exp())


def own_model():
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


@pytest.mark.slow
def test_chat_and_perplexity():
    model = ftgen.hf.load(MODEL, backend="cpu", dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    answer = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer).startswith("The capital of France is Paris")
    got, want = perplexity(model), perplexity(own_model())
    print(f"bf16: perplexity {got:.4f}, transformers {want:.4f}")
    assert got == pytest.approx(want, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K"])
def test_perplexity_with_gguf_experts(kind, tmp_path):
    own = own_model()
    file = write_experts(own, tmp_path / "experts.gguf", gguf.GGMLQuantizationType[kind])
    want = perplexity(own)
    del own
    got = perplexity(ftgen.hf.load(MODEL, gguf=file, backend="cpu", dtype=torch.float32))
    file.unlink()
    print(f"{kind}: perplexity {got:.4f}, transformers {want:.4f}")
    assert got == pytest.approx(want, rel=0.01)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_every_token_of_every_layer_is_within_the_bound(backend, tmp_path):
    own, steps = own_model(), {}
    file = write_experts(own, tmp_path / "experts.gguf", gguf.GGMLQuantizationType.Q8_0)
    for number, layer in enumerate(own.model.layers):

        def record(_, arguments, y, number=number):
            steps.setdefault(number, []).append((*arguments, y))

        layer.block_sparse_moe.experts.register_forward_hook(record)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    with torch.no_grad():
        for text in (TEXT, "The capital of France is Paris.", "def f(x):\n    return x + 1\n"):
            own(tokenizer(text, return_tensors="pt").input_ids)
    del own

    device, errors = "cpu" if backend == "cpu" else "cuda", []
    for reproducible in (False, True):  # the second keeps to the kernels of decode
        experts = ftgen.Experts(file, backend=backend, reproducible=reproducible)
        for number, recorded in steps.items():
            *inputs, want = (torch.cat(parts).to(device) for parts in zip(*recorded, strict=True))
            errors.append((experts.forward(number, *inputs) - want).norm(dim=1) / want.norm(dim=1))
    file.unlink()
    errors = torch.cat(errors)
    print(f"{len(errors) // 2} tokens of layers: median {errors.median():.4f}, worst {errors.max():.4f}")
    assert errors.max() < 2.5e-2
