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


@pytest.mark.parametrize("mmap", [1, 0])
@pytest.mark.parametrize("placement", [{}, {"gpu_layers": 2}])
def test_it_serves_on_ggmls_own_threads(llama, tiny, port, placement, mmap):
    settings = dict(cpu_moe=1, rpc_port=port, mmap=mmap, threads=2, batch_threads=2, **placement)
    ours, stock = (llama(BUILD, tiny["plain"], RUNS, options, **settings) for options in ((), None))
    assert_like_stock(ours, stock)
    assert_served(ours, 10 * TINY.layers)


@pytest.mark.parametrize("context_apart", [0, 1])
@pytest.mark.parametrize("cache_mib", [0, 3])
def test_nobody_reads_the_pages_that_were_given_back(llama, tiny, port, cache_mib, context_apart):
    # A LoRA sends a layer that has been packed to the GPU. llama.cpp's own cache would keep the weights' addresses.
    commands = [*RUNS, f"lora {tiny['lora']}", *RUNS]
    settings = dict(cpu_moe=1, rpc_port=port, mmap=0, cache_mib=cache_mib, context_apart=context_apart)
    ours, stock = (llama(BUILD, tiny["plain"], commands, options, **settings) for options in ((), None))
    assert_like_stock(ours, stock)
    assert ours.report["steps"] >= 10 * TINY.layers
