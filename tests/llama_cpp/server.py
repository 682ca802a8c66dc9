"""llama-server, on the loopback interface."""

import json
import signal
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import ENVIRONMENT

# Loopback needs no proxy, whatever the environment says.
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_until_ready(server, address):
    for _ in range(600):
        assert server.poll() is None
        try:
            return LOOPBACK.open(f"{address}/health", timeout=5).close()
        except OSError:
            time.sleep(0.2)
    pytest.fail("the server did not start")


def serve(command, path, requests):
    """Starts the server, sends it all the requests at once, and returns its greedy answers once it has ended well."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"http://127.0.0.1:{port}"

    def ask(body):
        with LOOPBACK.open(f"{address}/{path}", json.dumps(body | {"temperature": 0}).encode(), timeout=300) as answer:
            return json.load(answer)

    server = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], env=ENVIRONMENT)
    try:
        wait_until_ready(server, address)
        with ThreadPoolExecutor() as pool:
            answers = list(pool.map(ask, requests))
    finally:
        server.send_signal(signal.SIGINT)
        code = server.wait(60)
    assert code == 0
    return answers
