"""`ftgen.Experts` against transformers' own expert module."""

import subprocess
import sys
import threading
import time

import ftgen
import numpy as np
import pytest
import torch
from conftest import relative_error

PRECISE = 6e-3
GPU_BACKENDS = ["gpu", "offload", "hybrid"]


@pytest.fixture(scope="module")
def experts(tiny):
    return ftgen.Experts(tiny, backend="cpu", precision="precise", threads=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64])
def test_tensors_of_every_type(experts, batch, dtype, id_dtype):
    x, ids, weights, want = batch
    y = experts.forward(1, x.to(dtype), ids.to(id_dtype), weights.to(dtype))
    assert y.dtype == dtype
    assert relative_error(y, want) < PRECISE


def test_arrays_as_people_have_them(experts, batch):
    x, ids, weights, want = (tensor.numpy() for tensor in batch)
    y = experts.forward(1, x, ids, weights)
    assert isinstance(y, np.ndarray)
    assert relative_error(y, want) < PRECISE
    x.flags.writeable = False
    for other in (x, np.asfortranarray(x), x.astype(np.float64), x.astype(">f4"), np.repeat(x, 2, 1)[:, ::2]):
        assert np.array_equal(experts.forward(np.int64(1), other, ids.astype(np.uint8), weights.tolist()), y)
    assert experts.forward(1, x[:0], ids[:0], weights[:0]).shape == (0, 128)


def test_bad_input_names_its_cause(experts, batch, tiny):
    x, ids, weights, _ = batch
    for arguments, cause in [
        ((7, x, ids, weights), "layer 7"),
        ((1, x[:, :64], ids, weights), r"must be \(tokens, 128\)"),
        ((1, x, ids[:3], weights), "shapes"),
        ((1, x, ids.float(), weights), "ids cannot be"),
        ((1, x, ids + 8, weights), "out of range"),
        ((1, x, ids + 2**32, weights), "out of range"),
    ]:
        with pytest.raises(ftgen.InputError, match=cause):
            experts.forward(*arguments)
    with pytest.raises(ValueError, match="treads"):
        ftgen.Experts(tiny, treads=2)
    with pytest.raises(ftgen.Error, match="missing"):
        ftgen.Experts(tiny / "missing")


def test_the_report_and_the_layers(experts):
    assert (experts.report()["backend"], experts.report()["threads"]) == ("cpu", 2)
    assert list(experts.layers) == [0, 1]
    assert (experts.layers[1].intermediate, experts.layers[1].format) == (96, "bf16")


def test_other_threads_run_during_a_step():
    experts = ftgen.Experts("granite-3.1-1b-a400m", backend="cpu", format="q4_k", layers=[0], threads=1)
    x, ids = np.ones((2048, 1024), np.float32), np.zeros((2048, 8), np.int32)
    step = threading.Thread(target=experts.forward, args=(0, x, ids, np.ones(ids.shape, np.float32)))
    turns = 0
    step.start()
    while step.is_alive():
        turns += 1
        time.sleep(0)
    assert turns > 100


def test_torch_lends_its_threads(experts, batch, tiny):
    borrowing = ftgen.Experts(tiny, "cpu", precision="precise", openmp=True)
    assert borrowing.report()["threads"] == torch.get_num_threads()
    assert torch.equal(borrowing.forward(1, *batch[:3]), experts.forward(1, *batch[:3]))
    with pytest.raises(ftgen.InputError, match="OpenMP"):
        ftgen.Experts(tiny, "cpu", openmp=True, cores=[0])


WITHOUT_TORCH = """
import sys, ftgen
report = ftgen.Experts(sys.argv[1], "cpu", openmp=True).report()
assert "torch" not in sys.modules and "no OpenMP runtime" in str(report["fallbacks"])
"""


def test_torch_is_not_needed(tiny):
    assert subprocess.run([sys.executable, "-c", WITHOUT_TORCH, tiny]).returncode == 0


RANK = """
import sys, ftgen, torch, torch.distributed as distributed
model, folder, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
experts = ftgen.Experts(model, "cpu", precision="precise", experts=range(4 * rank, 4 * rank + 4), rank=(rank, 2))
y = experts.forward(1, *torch.load(f"{folder}/batch"))
distributed.all_reduce(y)
torch.save((y, experts.report()), f"{folder}/{rank}")
distributed.destroy_process_group()
"""


def test_two_processes_sum_to_one(experts, batch, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.save(batch[:3], tmp_path / "batch")
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, tiny, tmp_path, str(rank)]) for rank in range(2)]
    assert [rank.wait(300) for rank in ranks] == [0, 0]
    (y, first), (_, second) = (torch.load(tmp_path / str(rank)) for rank in range(2))
    assert torch.equal(y, experts.forward(1, *batch[:3]))  # a sum of two routes has no order
    assert first["host_bytes"] == second["host_bytes"] == experts.report()["host_bytes"] / 2
    assert not set(first["cores"]) & set(second["cores"])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cpu", *GPU_BACKENDS])
def test_gpu_tensors_on_the_current_stream(tiny, batch, backend):
    experts = ftgen.Experts(tiny, backend, precision="precise", slots=None if backend == "gpu" else 4)
    x, ids, weights = (tensor.cuda() for tensor in batch[:3])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a step on another stream would read `late` before it is written
        late = x.bfloat16()
        pending = experts.submit(1, late, ids, weights)
        assert relative_error(pending.wait(), batch[3]) < PRECISE
    assert relative_error(experts.forward(1, *batch[:3]), batch[3]) < PRECISE


@pytest.mark.gpu
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_a_graph_replays_with_new_routes(tiny, batch, backend):
    experts = ftgen.Experts(tiny, backend, precision="precise", slots=None if backend == "gpu" else 4)
    inputs = [tensor[:1].cuda() for tensor in batch[:3]]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = experts.forward(1, *inputs)
    rows = []
    for token in range(9):
        for static, tensor in zip(inputs, batch, strict=False):
            static.copy_(tensor[token : token + 1])
        graph.replay()
        rows.append(y.clone())
    assert relative_error(torch.cat(rows), batch[3]) < PRECISE
    inputs[1].fill_(8)
    graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(ftgen.Error, match="out of range"):
        experts.check()


@pytest.mark.gpu
def test_recorded_usage_fills_a_resized_cache(tiny, batch, tmp_path):
    token = [tensor[:1].cuda() for tensor in batch[:3]]
    recording = ftgen.Experts(tiny, "offload", precision="precise", slots=2)
    recording.resize_cache(4)
    y = recording.forward(1, *token)
    torch.cuda.synchronize()
    recording.save_usage(tmp_path / "usage.json")
    serving = ftgen.Experts(tiny, "offload", precision="precise", slots=4, usage=tmp_path / "usage.json")
    assert torch.equal(serving.forward(1, *token), y)
    assert serving.report()["gpu"]["total"]["missing"] == 0
