"""A released model under llama.cpp's own server."""

import json
import re
import signal
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import ENVIRONMENT, FTGEN, prefix_of

pytestmark = pytest.mark.slow
# Loopback needs no proxy, whatever the environment says.
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture(scope="module")
def tools():
    return prefix_of("9222") / "bin"


def test_perplexity_is_within_half_a_percent_of_stocks(granite, tmp_path):
    # Routes that tip one way or the other move the figure by about 1% over 500 tokens, so it takes many more.
    program, text = prefix_of("programs") / "lib/llama-perplexity", prefix_of("checkout") / "docs/build.md"
    command = [program, "-m", granite, "-f", text, "-c", "512", "-t", "2"]

    def perplexity(*wrapper):
        output = subprocess.run([*wrapper, *command], env=ENVIRONMENT, capture_output=True, text=True, check=True)
        return float(re.search(r"Final estimate: PPL = ([\d.]+)", output.stdout + output.stderr)[1])

    ours, stock = perplexity(FTGEN, "exec", "--report", tmp_path / "report", "--"), perplexity()
    print("perplexity", ours, "and stock's", stock)
    report = json.loads((tmp_path / "report").read_text())
    assert report["steps"] >= 24 and not report["declined"]
    assert ours <= 1.005 * stock


def ask(port, question):
    body = dict(messages=[dict(role="user", content=question)], max_tokens=12, temperature=0)
    request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(body).encode())
    with LOOPBACK.open(request, timeout=300) as answer:
        return json.load(answer)["choices"][0]["message"]["content"]


def wait_until_ready(server, port):
    for _ in range(600):
        assert server.poll() is None
        try:
            return LOOPBACK.open(f"http://127.0.0.1:{port}/health", timeout=5).close()
        except OSError:
            time.sleep(0.2)
    pytest.fail("the server did not start")


@pytest.mark.parametrize("with_draft", [False, True])
def test_the_server_answers_several_chats_at_once(tools, granite, tmp_path, with_draft):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        tools / "llama-server",
        "-m",
        granite,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "-np",
        "3",
        "-c",
        "1536",
    ]
    command += ["-md", granite, "--spec-type", "draft-simple", "--no-mmap"] if with_draft else []
    capitals = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome"}
    server = subprocess.Popen([FTGEN, "exec", "--report", tmp_path / "report", "--", *command], env=ENVIRONMENT)
    try:
        wait_until_ready(server, port)
        with ThreadPoolExecutor() as pool:
            answers = list(pool.map(lambda land: ask(port, f"What is the capital of {land}?"), capitals))
    finally:
        server.send_signal(signal.SIGINT)
        code = server.wait(60)
    assert all(city in answer for city, answer in zip(capitals.values(), answers, strict=True)), answers
    report = json.loads((tmp_path / "report").read_text())
    assert (code, report["declined"], len(report["instances"])) == (0, [], 1 + with_draft)
    assert all(instance["steps"] > 24 for instance in report["instances"])
