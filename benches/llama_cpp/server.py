"""llama-server, on the loopback interface."""

import json
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

# Loopback needs no proxy, whatever the environment says.
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])


def wait_until_ready(server: subprocess.Popen[bytes], address: str) -> None:
    for _ in range(600):
        if server.poll() is not None:
            break
        try:
            LOOPBACK.open(f"{address}/health", timeout=5).close()
            return
        except OSError:
            time.sleep(0.2)
    raise RuntimeError("the server did not start")


def serve(
    command: Sequence[str | Path],
    environment: Mapping[str, str],
    path: str,
    requests: list[dict[str, Any]],
    at_once: int | None = None,
) -> list[Any]:
    """Starts the server, sends it the requests, greedy by default, and returns its answers once it has ended well."""
    port = free_port()
    address = f"http://127.0.0.1:{port}"

    def ask(body: dict[str, Any]) -> Any:
        with LOOPBACK.open(f"{address}/{path}", json.dumps({"temperature": 0} | body).encode(), timeout=300) as answer:
            return json.load(answer)

    server = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], env=environment)
    try:
        wait_until_ready(server, address)
        with ThreadPoolExecutor(at_once) as pool:
            answers = list(pool.map(ask, requests))
    finally:
        server.send_signal(signal.SIGINT)
        code = server.wait(60)
    if code:
        raise RuntimeError(f"the server ended with {code}")
    return answers
