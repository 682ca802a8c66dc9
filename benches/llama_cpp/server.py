"""llama-server, on the loopback interface."""

import json
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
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


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    address: str

    def ask(self, path: str, request: dict[str, Any]) -> Any:
        """The answer is greedy by default."""
        body = json.dumps({"temperature": 0} | request).encode()
        with LOOPBACK.open(f"{self.address}/{path}", body, timeout=300) as answer:
            return json.load(answer)


@contextmanager
def running(command: Sequence[str | Path], environment: Mapping[str, str]) -> Iterator[Server]:
    """A server that is ready, and that must end well."""
    port = free_port()
    process = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], env=environment)
    try:
        server = Server(process, f"http://127.0.0.1:{port}")
        wait_until_ready(process, server.address)
        yield server
    finally:
        process.send_signal(signal.SIGINT)
        code = process.wait(60)
    if code:
        raise RuntimeError(f"the server ended with {code}")


def serve(
    command: Sequence[str | Path],
    environment: Mapping[str, str],
    path: str,
    requests: list[dict[str, Any]],
    at_once: int | None = None,
) -> list[Any]:
    """Starts the server, and returns its answers to the requests."""
    with running(command, environment) as server, ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(partial(server.ask, path), requests))
