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


@pytest.mark.parametrize("kind", ["Q8_0", pytest.param("Q4_K", marks=pytest.mark.slow)])
def test_perplexity_with_gguf_experts(kind, tmp_path):
    own = own_model()
    file = write_experts(own, tmp_path / "experts.gguf", gguf.GGMLQuantizationType[kind])
    want = perplexity(own)
    del own
    got = perplexity(ftgen.hf.load(MODEL, gguf=file, backend="cpu", dtype=torch.float32))
    file.unlink()
    print(f"{kind}: perplexity {got:.4f}, transformers {want:.4f}")
    assert got == pytest.approx(want, rel=0.01)
