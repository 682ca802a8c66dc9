"""A released model under llama.cpp's own server."""

import json
import re
import subprocess

import pytest
from conftest import ENVIRONMENT, FTGEN, prefix_of
from server import serve

pytestmark = pytest.mark.slow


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


@pytest.mark.parametrize("with_draft", [False, True])
def test_the_server_answers_several_chats_at_once(tools, granite, tmp_path, with_draft):
    command = [FTGEN, "exec", "--report", tmp_path / "report", "--", tools / "llama-server", "-m", granite]
    command += ["-np", "3", "-c", "1536"]
    command += ["-md", granite, "--spec-type", "draft-simple", "--no-mmap"] if with_draft else []
    capitals = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome"}
    questions = [[dict(role="user", content=f"What is the capital of {land}?")] for land in capitals]
    replies = serve(
        command, ENVIRONMENT, "v1/chat/completions", [dict(messages=own, max_tokens=12) for own in questions]
    )
    answers = [reply["choices"][0]["message"]["content"] for reply in replies]
    assert all(city in answer for city, answer in zip(capitals.values(), answers, strict=True)), answers
    report = json.loads((tmp_path / "report").read_text())
    assert (report["declined"], len(report["instances"])) == ([], 1 + with_draft)
    assert all(instance["steps"] > 24 for instance in report["instances"])
