"""Forks, signals, limits and warnings, each in an interpreter of its own."""

import os
import subprocess
import sys
import textwrap

import ftgen
import numpy as np
import pytest
from conftest import FTGEN

PRELUDE = """
import ftgen, multiprocessing, os, signal, sys, threading, time, numpy as np
MODEL, step = sys.argv[1], (np.ones((3, 128), "f"), [[0, 1]] * 3, [[0.5, 0.5]] * 3)
def threads():
    return len(os.listdir("/proc/self/task"))
"""


@pytest.fixture
def python(tiny):
    def run(script, **variables):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script), tiny]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ | variables)
        assert result.returncode == 0 and "panicked" not in result.stderr, result.stderr
        return result

    return run


def test_a_forked_child_loads_steps_and_drops(python):
    python("""
        experts = ftgen.Experts(MODEL, "cpu", threads=2)
        want = experts.forward(0, *step)
        def work(_):
            global experts
            inherited, experts = experts.forward(0, *step), ftgen.Experts(MODEL, "cpu", threads=2)
            return inherited, experts.forward(0, *step)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert all((y == want).all() for pair in pool.map(work, range(4)) for y in pair)
    """)


def test_experts_on_disk_are_read_in_a_forked_child_and_without_threads(python, tiny, tmp_path):
    packed = tmp_path / "experts.ftgen"
    subprocess.run([FTGEN, "pack", tiny, "-o", packed], check=True)
    script = f"""
        want = ftgen.Experts(MODEL, "cpu", threads=1).forward(0, *step)
        experts = ftgen.Experts({str(packed)!r}, "cpu", threads=1, host_bytes=100_000)
        if os.fork() == 0:
            signal.alarm(20)
            assert (experts.forward(0, *step) == want).all() and experts.report()["disk"]["reads"] == 2
            del experts
            os._exit(0)
        assert os.wait()[1] == 0 and (experts.forward(0, *step) == want).all()
    """
    python(script)
    python(script, RUST_MIN_STACK=str(1 << 60))


def test_experts_on_disk_take_their_budget_and_little_more(python, tmp_path):
    """The experts are six times the budget, and every one of them is routed to."""
    packed = tmp_path / "experts.ftgen"
    subprocess.run([FTGEN, "pack", "granite-3.1-1b-a400m", "--format", "q2_k", "-o", packed], check=True)
    python(f"""
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
        experts = ftgen.Experts({str(packed)!r}, "cpu", threads=2, host_bytes=64 << 20)
        before = resident()
        for layer in experts.layers:
            experts.forward(layer, np.ones((4, 1024), "f"), np.arange(32).reshape(4, 8), np.ones((4, 8), "f"))
        assert 60 << 20 < resident() - before < 80 << 20, resident() - before
    """)
    packed.unlink()


def test_a_fork_during_another_thread_s_step_is_an_error_and_no_hang(python):
    python("""
        experts = ftgen.Experts(MODEL, "cpu", threads=1)
        long = [np.repeat(array, 30000, 0) for array in step]
        def keep_stepping():
            while True:
                experts.forward(0, *long)
        threading.Thread(target=keep_stepping, daemon=True).start()
        time.sleep(0.3)
        if os.fork() == 0:
            signal.alarm(20)
            try:
                experts.forward(0, *step)
            except ftgen.Error as error:
                assert "fork" in str(error)
            os._exit(0)
        os._exit(os.wait()[1] != 0)
    """)


@pytest.mark.parametrize("options", ["threads=1", "threads=2, openmp=True"])
def test_loading_leaves_no_threads_behind(python, options):
    """Nor does an instance that borrows torch's. The system lists a thread for a moment after it has ended."""
    python(f"""
        import torch
        before = threads()
        experts = ftgen.Experts(MODEL, "cpu", {options})
        deadline = time.monotonic() + 10
        while threads() != before:
            assert time.monotonic() < deadline
    """)


def test_it_runs_where_no_thread_can_start(python):
    """No stack can be this large."""
    script = 'print(ftgen.Experts(MODEL, "cpu", threads=1).forward(0, *step))'
    assert python(script, RUST_MIN_STACK=str(1 << 60)).stdout == python(script).stdout


def test_binding_openmp_s_threads_does_not_leave_one(python):
    script = 'import torch; print(ftgen.Experts(MODEL, "cpu").report()["threads"])'
    assert python(script, OMP_PROC_BIND="true").stdout == python(script).stdout


def test_kernels_load_where_written_memory_may_not_run(python):
    script = """
        import ctypes
        PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
        if ctypes.CDLL(None).prctl(PR_SET_MDWE, REFUSE_EXEC_GAIN, 0, 0, 0) == 0:
            print(ftgen.Experts(MODEL, "cpu").forward(0, *step).any())
    """
    if not (said := python(script).stdout):
        pytest.skip("this kernel lacks PR_SET_MDWE")
    assert said == "True\n"


def test_ctrl_c_stops_a_load_and_a_step(python):
    python("""
        def interrupt(*_):
            os.kill(os.getpid(), signal.SIGINT)
        def is_stopped(work):
            try:
                work()
            except KeyboardInterrupt:
                return True
        signal.signal(signal.SIGINT, signal.default_int_handler)
        seen = []
        def progress(stage, done, total):
            if stage == "loading":
                seen.append(done / total)
                if len(seen) == 1:
                    interrupt()
        load = lambda: ftgen.Experts("qwen3-30b-a3b", "cpu", format="q4_k", layers=range(6), progress=progress)
        assert is_stopped(load) and max(seen) < 1

        experts = ftgen.Experts("olmoe-1b-7b", "cpu", format="q4_k", layers=[0], isa="portable", experts=range(2))
        x, y = np.ones((20000, 2048), "f"), np.full((20000, 2048), np.nan, "f")
        ids, weights = np.zeros((20000, 8), "i"), np.ones((20000, 8), "f")
        threading.Timer(0.2, interrupt).start()
        assert is_stopped(lambda: experts.forward(0, x, ids, weights, out=y)) and np.isnan(y).any()
        assert np.isfinite(experts.forward(0, x[:2], ids[:2], weights[:2])).all()
    """)


def test_a_damaged_profile_is_a_warning(python, tmp_path):
    (tmp_path / "profile.json").write_text("{")
    assert "RuntimeWarning: ftgen:" in python('ftgen.Experts(MODEL, "cpu")', FTGEN_CACHE=str(tmp_path)).stderr


@pytest.mark.parametrize("name, value", [("threads", "2"), ("alpha", float("nan")), ("slots", object()), ("limit", 3)])
def test_a_bad_option_is_named_as_python_spells_it(tiny, name, value):
    with pytest.raises(ftgen.Error, match=name) as refusal:
        ftgen.Experts(tiny, "cpu", **{name: value})
    assert "--" not in str(refusal.value)


def test_numpy_s_numbers_are_options(tiny):
    assert ftgen.Experts(tiny, "cpu", activation="gpt_oss", alpha=np.float32(2), threads=np.int64(1)).layers
