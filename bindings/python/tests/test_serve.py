"""`ftgen exec -- transformers serve`, on the loopback interface."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import ftgen
import pytest
import tokenizers
import torch
import transformers
from conftest import FTGEN, relative_error
from ftgen._engines.transformers_serve import adapt, bytes_to_leave

pytest.importorskip("fastapi")
sys.path.append(str(Path(__file__).parents[3] / "benches/llama_cpp"))

from server import LOOPBACK, free_port, wait_until_ready
from transformers.cli.serving import model_manager
from transformers.cli.serving.utils import GenerationState


def chat_with(model, tmp_path, flags=()):
    """The server's answer, and ftgen's report."""
    folder = shutil.copytree(model, tmp_path / "model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{number}": number for number in range(257)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2", chat_template=template)
    tokenizer.save_pretrained(folder)
    port = str(free_port())
    serve = [Path(sys.executable).with_name("transformers"), "serve", folder, "--host", "127.0.0.1", "--port", port]
    command = [FTGEN, "exec", "--report", tmp_path / "report", "--", *serve, *flags]
    kept = {name: os.environ[name] for name in ("PATH", "HOME", "PYTHONPATH", "FTGEN_CACHE") if name in os.environ}
    offline = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
    server, address = subprocess.Popen(command, env=kept | offline), f"http://127.0.0.1:{port}"
    try:
        wait_until_ready(server, address)
        chat = {"model": str(folder), "messages": [{"role": "user", "content": "w5 w9 w77"}], "max_tokens": 5}
        body, headers = json.dumps(chat).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{address}/v1/chat/completions", body, headers)
        answer = json.load(LOOPBACK.open(request, timeout=200))
        # The model's process writes its report twice a second.
        time.sleep(1)
    finally:
        server.send_signal(signal.SIGINT)
        server.wait(60)
    return answer, json.loads((tmp_path / "report").read_text())


@pytest.mark.parametrize("flags", [[], pytest.param(["--continuous-batching"], marks=pytest.mark.slow)])
def test_the_server_chats_through_ftgen(tiny, tmp_path, flags):
    answer, report = chat_with(tiny, tmp_path, flags)
    assert answer["choices"][0]["message"]["content"].strip().startswith("w")
    assert report["steps"] >= 2 * answer["usage"]["completion_tokens"]


def test_a_model_with_neither_experts_nor_attention_is_left_to_the_server(tmp_path):
    config = transformers.MambaConfig(vocab_size=257, hidden_size=64, num_hidden_layers=1)
    transformers.MambaForCausalLM(config).save_pretrained(tmp_path / "mamba")
    answer, report = chat_with(tmp_path / "mamba", tmp_path)
    assert answer["usage"]["completion_tokens"] and report["declined"] and not report["steps"]


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"),
        ("gemma4", "Gemma4ForConditionalGeneration"),
        ("qwen3_moe", "Qwen3MoeForSequenceClassification"),
    ],
)
def test_it_loads_the_class_that_the_server_would(family, name, families, tmp_path, monkeypatch):
    getattr(transformers, name)(families.tiny_config(family, families.FAMILIES[family][0])).save_pretrained(tmp_path)
    loader = model_manager.ModelLoader("cpu")
    loader.ftgen_settings, own = GenerationState(), loader._load_model(str(tmp_path))
    # So that they are restored afterwards.
    for owner, method in (model_manager.ModelLoader, "_load_model"), (model_manager.EngineClient, "start_process"):
        monkeypatch.setattr(owner, method, vars(owner)[method])
    adapt(model_manager)
    model, prompt = loader._load_model(str(tmp_path)), torch.tensor([[5, 9, 7]])
    with torch.no_grad():
        assert type(model) is type(own) and relative_error(model(prompt).logits, own(prompt).logits) < 1e-3
    assert model.ftgen_experts.report()["steps"] > 0


def test_the_cache_leaves_room_for_the_servers_settings():
    def gib(**settings):
        sizes = dict(num_hidden_layers=48, num_key_value_heads=4, head_dim=128, max_position_embeddings=262_144)
        return bytes_to_leave(transformers.Qwen3MoeConfig(**sizes), GenerationState(**settings)) / 2**30

    # Qwen3-30B-A3B keeps 96 KiB for each token, which is 3 GiB for 32,768.
    assert 2 < gib() < 4 and gib(max_model_len=65_536) - gib(max_model_len=32_768) > 3
    blocks = (transformers.ContinuousBatchingConfig(num_blocks=count) for count in (128, 256))
    fewer, more = (gib(continuous_batching=True, cb_config=config) for config in blocks)
    assert more - fewer == pytest.approx(3 / 0.9) and fewer > gib(continuous_batching=True) > gib()


def test_every_kind_of_model_gets_a_budget_or_is_declined():
    budgets = {}
    for kind in transformers.CONFIG_MAPPING.keys():  # noqa: SIM118
        try:
            config = transformers.AutoConfig.for_model(kind)
        except Exception:  # It has no defaults, or needs another package.
            continue
        with contextlib.suppress(ftgen.Error):
            budgets[kind] = bytes_to_leave(config, GenerationState())
    # Its heads differ from layer to layer.
    assert "dots3_note" in budgets and "llama" not in budgets and min(budgets.values()) > 2**31
