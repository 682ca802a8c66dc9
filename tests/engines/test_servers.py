"""FreeToken, vLLM and `transformers serve` under `ftgen exec` on a GPU, against transformers in f32."""

import json
import os
import signal
import string
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gpt_oss
import pytest
import torch
import transformers

BENCHES = Path(__file__).parents[2] / "benches"
sys.path += [str(BENCHES / "servers"), str(BENCHES / "llama_cpp")]

import random_model  # noqa: E402
from server import LOOPBACK, free_port  # noqa: E402

FTGEN = os.environ.get("FTGEN_BIN", Path(__file__).parents[2] / "target/debug/ftgen")
# Each is one token.
LETTERS, ANSWER = string.ascii_letters + string.digits + "+-", 24
# A long prompt takes the prefill kernels.
PROMPTS = [torch.randint(len(LETTERS), [size], generator=torch.Generator().manual_seed(size)) for size in (3, 20, 700)]
LAYERS, EXPERTS = 4, 128
# Qwen3's. The engines' logits, and so their need of memory, grow with it.
VOCABULARY = 151_936
# What comes before the model, the flag that grants a share of the card, and the GiB that fit about half the experts.
SERVERS = {
    "freetoken": (["-c", "from freetoken.cli import main; main()", "serve", "--model"], "--memory-ratio", 6),
    "vllm": (["-m", "vllm.entrypoints.cli.main", "serve"], "--gpu-memory-utilization", 15),
}

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its folder, with 4.5 GiB of experts, and the same in f32."""
    torch.manual_seed(0)
    sizes = dict(vocab_size=VOCABULARY, hidden_size=2048, head_dim=128, max_position_embeddings=1024)
    sizes |= dict(num_hidden_layers=LAYERS, num_attention_heads=4, num_key_value_heads=2)
    sizes |= dict(num_experts=EXPERTS, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True)
    config, folder = transformers.AutoConfig.for_model("qwen3_moe", **sizes), tmp_path_factory.mktemp("model")
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").requires_grad_(False)
    # So only letters are ever the likeliest.
    model.lm_head.weight[len(LETTERS) :] = 0
    model.bfloat16().save_pretrained(folder)
    vocabulary = {letter: number for number, letter in enumerate(LETTERS)}
    transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    # The model above has had its rotary frequencies rounded too.
    return folder, type(model).from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")


def environment():
    kept = "PATH", "HOME", "LD_LIBRARY_PATH", "FTGEN_CACHE", "FTGEN_LLVM"
    variables = {name: os.environ[name] for name in kept if name in os.environ}
    variables["PYTHONPATH"] = os.pathsep.join([os.environ["PYTHONPATH"], os.environ["FTGEN_ENGINES"]])
    # These only keep the engines off the network.
    variables |= {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
    variables |= {"VLLM_NO_USAGE_STATS": "1", "FLASHINFER_CUBINS_REPOSITORY": ""}
    return variables | {"GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}


def complete(port, folder, prompt):
    text = "".join(LETTERS[token] for token in prompt)
    body = dict(model=str(folder), prompt=text, max_tokens=ANSWER, temperature=0)
    address, headers = f"http://127.0.0.1:{port}/v1/completions", {"Content-Type": "application/json"}
    with LOOPBACK.open(urllib.request.Request(address, json.dumps(body).encode(), headers), timeout=100) as answer:
        return torch.tensor([LETTERS.index(letter) for letter in json.load(answer)["choices"][0]["text"]])


def wait_until_it_answers(server, port, folder, log):
    deadline = time.monotonic() + 400
    while True:
        try:
            return complete(port, folder, PROMPTS[0])
        except OSError:
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(0.5)


@pytest.fixture
def shrink_card():
    """The engines take what is free, so these tests need the card to themselves."""
    ballast = []
    yield lambda gib: ballast.append(
        torch.empty(torch.cuda.mem_get_info()[0] - int(gib * 2**30), dtype=torch.uint8, device="cuda")
    )
    ballast.clear()
    torch.cuda.empty_cache()


def assert_likeliest(reference, prompts, answers):
    regrets = []
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = reference(torch.cat([prompt, answer])[None]).logits[0, len(prompt) - 1 : -1, : len(LETTERS)]
        regrets += ((logits.max(1).values - logits.gather(1, answer[:, None])[:, 0]) / logits.std(1)).tolist()
    # A wrong token lies two deviations below the best. A route that tips the other way costs a fraction of one.
    assert len(regrets) > 2 * ANSWER and torch.tensor(regrets).mean() < 0.05, regrets


def assert_serves(model, start, flags, backend, tmp_path):
    (folder, reference), log, port = model, tmp_path / "log", free_port()
    command = [FTGEN, "exec", "--report", tmp_path / "report", "--", sys.executable, *start, folder, *flags]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as stream:
        server = subprocess.Popen(command, env=environment(), stdout=stream, stderr=stream, start_new_session=True)
    try:
        wait_until_it_answers(server, port, folder, log)
        with ThreadPoolExecutor() as pool:
            answers = list(pool.map(lambda prompt: complete(port, folder, prompt), PROMPTS))
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGINT)
        server.wait(60)

    report = json.loads((tmp_path / "report").read_text())
    (instance,) = report["instances"]
    assert report["steps"] and not report["declined"] and instance["backend"] == backend
    assert backend == "gpu" or 0 < sum(instance["gpu"]["slots"]) < LAYERS * EXPERTS
    assert_likeliest(reference, PROMPTS, answers)


@pytest.mark.parametrize("memory", ["small card", "small share", "large card"])
@pytest.mark.parametrize("engine", SERVERS)
def test_the_server_completes_several_prompts_within_the_engines_memory(model, shrink_card, engine, memory, tmp_path):
    (start, share, small_gib), flags = SERVERS[engine], []
    if memory == "small share":
        flags = [share, str(small_gib * 2**30 / torch.cuda.mem_get_info()[1])]
    else:
        shrink_card(small_gib if memory == "small card" else 24)
    assert_serves(model, start, flags, "gpu" if memory == "large card" else "hybrid", tmp_path)


@pytest.mark.parametrize(("flags", "card_gib"), [([], 7.5), (["--continuous-batching"], 12.5)])
def test_transformers_serves_on_a_small_card(model, shrink_card, flags, card_gib, tmp_path):
    shrink_card(card_gib)
    assert_serves(model, ["-m", "transformers.cli.transformers", "serve"], flags, "hybrid", tmp_path)


def test_vllm_runs_gpt_oss(tmp_path):
    """Its server would download the vocabulary of gpt-oss's chats, so this is the engine alone."""
    torch.manual_seed(0)
    sizes = dict(vocab_size=len(LETTERS), hidden_size=576, intermediate_size=288, num_hidden_layers=2)
    reference = gpt_oss.save(tmp_path, **sizes, num_attention_heads=8, num_key_value_heads=2, num_local_experts=16)
    script = f"""import json, vllm
engine = vllm.LLM({str(tmp_path)!r}, skip_tokenizer_init=True, gpu_memory_utilization=0.1)
sampling = vllm.SamplingParams(temperature=0, max_tokens={ANSWER}, ignore_eos=True, detokenize=False)
results = engine.generate({[{"prompt_token_ids": prompt.tolist()} for prompt in PROMPTS]}, sampling)
json.dump([result.outputs[0].token_ids for result in results], open("answers", "w"))"""
    command = [FTGEN, "exec", "--slots", "8", "--report", "report", "--", sys.executable, "-c", script]
    subprocess.run(command, cwd=tmp_path, env=environment(), check=True, timeout=600)
    assert json.loads((tmp_path / "report").read_text())["instances"][0]["backend"] == "hybrid"
    assert_likeliest(reference, PROMPTS, map(torch.tensor, json.loads((tmp_path / "answers").read_text())))


@pytest.mark.parametrize("engine", SERVERS)
def test_it_looks_ahead_inside_the_engines_graphs(engine, tmp_path):
    """The benchmark's process runs the whole engine, and can ask ftgen for its counts between two requests."""
    model = tmp_path / "model"
    random_model.write(model, "fp8", random_model.Geometry(layers=3, experts=64, shared_expert=engine == "freetoken"))
    command = [FTGEN, "exec", "--slots", "48", "--", sys.executable, BENCHES / f"servers/{engine}_arm.py", model, "{}"]
    request = json.dumps(["decode", 1, 64, 1])
    result = subprocess.run(command, input=request, env=environment(), capture_output=True, text=True, timeout=600)
    assert result.stdout, result.stderr[-6000:]
    # By chance, an eighth would be recalled.
    assert json.loads(result.stdout)["recall"] > 0.4
