"""A build without OpenMP beside a GPU that is not CUDA's. ggml's RPC server, on loopback, plays the GPU."""

import socket
import subprocess
import time
from contextlib import suppress

import pytest
from conftest import ENVIRONMENT, TINY, assert_like_stock, assert_served, prefix_of
from server import free_port

BUILD = "source-without-openmp"
RUNS = ["run 40 2", "run 1 8"]


@pytest.fixture(scope="module")
def port():
    port = free_port()
    command = [prefix_of(BUILD) / "lib/ggml-rpc-server", "--host", "127.0.0.1", "--port", str(port), "--threads", "1"]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        while server.poll() is None:
            with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.05)
        yield port
        server.kill()


@pytest.fixture
def ours(llama, tiny, port):
    def run(ftgen=(), **settings):
        settings |= {"cpu_moe": 1, "rpc_port": port}
        ours, stock = (llama(BUILD, tiny["plain"], RUNS, options, **settings) for options in (ftgen, None))
        assert_like_stock(ours, stock)
        return ours

    return run


@pytest.mark.parametrize("mmap", [1, 0])
def test_it_serves_if_a_layer_on_the_cpu_brings_ggmls_pool_into_reach(ours, mmap):
    assert_served(ours(gpu_layers=2, mmap=mmap), 10 * TINY.layers)


@pytest.mark.parametrize("mmap", [1, 0])
def test_otherwise_it_serves_only_if_a_backend_is_named(ours, mmap):
    assert_served(ours(["--backend", "cpu"], mmap=mmap), 10 * TINY.layers)
    outcome = ours(mmap=mmap)
    assert len(outcome.report["declined"]) == TINY.layers and not outcome.report["steps"]
    assert "without OpenMP" in outcome.errors
