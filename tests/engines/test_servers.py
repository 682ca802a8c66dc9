"""FreeToken and vLLM under `ftgen exec` on a GPU: their servers against transformers in f32, and looking ahead."""

import json
import os
import signal
import socket
import string
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers

FTGEN = os.environ.get("FTGEN_BIN", Path(__file__).parents[2] / "target/debug/ftgen")
BENCHMARK = Path(__file__).parents[2] / "benches/servers"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# Each is one token.
LETTERS, ANSWER = string.ascii_letters + string.digits + "+-", 24
# A long prompt takes the prefill kernels.
PROMPTS = [torch.randint(len(LETTERS), [size], generator=torch.Generator().manual_seed(size)) for size in (3, 20, 700)]
# What comes before the model, and after it. The other tests' engines share the card, and flashinfer is not installed.
# vLLM's compiler works only with the torch that it pins, so its graphs are captured without it.
SERVERS = {
    "freetoken": (["-c", "from freetoken.cli import main; main()", "serve", "--model"], "--num-pages 4096"),
    "vllm": (
        ["-m", "vllm.entrypoints.cli.main", "serve"],
        "-O0 -cc.cudagraph_mode=FULL_DECODE_ONLY "
        "--max-num-seqs 4 --attention-backend TRITON_ATTN --kv-cache-memory-bytes 256M --gpu-memory-utilization 0.1",
    ),
}

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def save_model(folder):
    torch.manual_seed(0)
    sizes = dict(
        vocab_size=len(LETTERS), hidden_size=512, num_hidden_layers=3, head_dim=128, max_position_embeddings=1024
    )
    sizes |= dict(num_attention_heads=4, num_key_value_heads=2, num_experts=16, num_experts_per_tok=4)
    config = transformers.AutoConfig.for_model("qwen3_moe", **sizes, moe_intermediate_size=256, norm_topk_prob=True)
    config.initializer_range = 0.05
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").requires_grad_(False)
    model.bfloat16().save_pretrained(folder)
    vocabulary = {letter: number for number, letter in enumerate(LETTERS)}
    transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )


def environment():
    kept = "PATH", "HOME", "LD_LIBRARY_PATH", "FTGEN_CACHE", "FTGEN_LLVM"
    variables = {name: os.environ[name] for name in kept if name in os.environ}
    variables["PYTHONPATH"] = os.pathsep.join([os.environ["PYTHONPATH"], os.environ["FTGEN_ENGINES"]])
    variables |= {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
    return variables


def complete(port, prompt):
    body = dict(model="tiny", prompt="".join(LETTERS[token] for token in prompt), max_tokens=ANSWER, temperature=0)
    address, headers = f"http://127.0.0.1:{port}/v1/completions", {"Content-Type": "application/json"}
    with DIRECT.open(urllib.request.Request(address, json.dumps(body).encode(), headers), timeout=200) as answer:
        return torch.tensor([LETTERS.index(letter) for letter in json.load(answer)["choices"][0]["text"]])


def wait_until_it_answers(server, port, log):
    deadline = time.monotonic() + 400
    while True:
        try:
            return complete(port, PROMPTS[0])
        except OSError:
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(0.5)


@pytest.mark.parametrize("engine", SERVERS)
def test_the_server_completes_several_prompts_at_once(engine, tmp_path):
    reference, log = save_model(tmp_path / "model"), tmp_path / "log"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    start, flags = SERVERS[engine]
    command = [FTGEN, "exec", "--slots", "12", "--report", tmp_path / "report", "--", sys.executable, *start]
    command += [
        tmp_path / "model",
        *flags.split(),
        "--served-model-name",
        "tiny",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with log.open("w") as stream:
        server = subprocess.Popen(command, env=environment(), stdout=stream, stderr=stream, start_new_session=True)
    try:
        wait_until_it_answers(server, port, log)
        with ThreadPoolExecutor() as pool:
            answers = list(pool.map(lambda prompt: complete(port, prompt), PROMPTS))
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGINT)
        server.wait(60)

    report = json.loads((tmp_path / "report").read_text())
    assert report["steps"] and not report["declined"] and report["instances"][0]["gpu"]["slots"] == [12]
    regrets = []
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        logits = reference(torch.cat([prompt, answer])[None]).logits[0, len(prompt) - 1 : -1]
        regrets += ((logits.max(1).values - logits.gather(1, answer[:, None])[:, 0]) / logits.std(1)).tolist()
    # A wrong token lies two deviations below the best. A route that tips the other way costs a fraction of one.
    assert len(regrets) > 2 * ANSWER and torch.tensor(regrets).mean() < 0.05, regrets


@pytest.mark.parametrize("engine", SERVERS)
def test_it_looks_ahead_inside_the_engines_graphs(engine, tmp_path):
    """The benchmark's process runs the whole engine, and can ask ftgen for its counts between two requests."""
    sys.path.append(str(BENCHMARK))
    import random_model

    model, settings = tmp_path / "model", {}
    random_model.write(model, "fp8", random_model.Geometry(layers=3, experts=64, shared_expert=engine == "freetoken"))
    if engine == "vllm":
        graphs_alone = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
        settings = {"attention_backend": "TRITON_ATTN", "compilation_config": graphs_alone}
    command = [FTGEN, "exec", "--slots", "48", "--", sys.executable, BENCHMARK / f"{engine}_arm.py", model]
    request = json.dumps(["decode", 1, 64, 1])
    result = subprocess.run(
        [*command, json.dumps(settings)], input=request, env=environment(), capture_output=True, text=True, timeout=600
    )
    assert result.stdout, result.stderr[-6000:]
    # By chance, an eighth would be recalled.
    assert json.loads(result.stdout)["recall"] > 0.4
