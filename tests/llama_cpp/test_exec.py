"""`ftgen exec` as a wrapper of any command."""

import json
import shutil
import signal
import subprocess

import pytest
from conftest import ENVIRONMENT, FTGEN


def execute(*words, program=FTGEN, **variables):
    return subprocess.run([program, "exec", *words], env=ENVIRONMENT | variables, capture_output=True, text=True)


def test_arguments_and_the_exit_code_pass_through_and_idleness_is_reported(tmp_path):
    result = execute("--report", tmp_path / "report", "--", "sh", "-c", 'echo "$1"; exit 7', "sh", "--threads $HOME é")
    assert (result.returncode, result.stdout) == (7, "--threads $HOME é\n")
    assert "without using ftgen" in result.stderr
    assert json.loads((tmp_path / "report").read_text())["steps"] == 0


def test_a_command_that_cannot_start_and_bad_options_are_named(tmp_path):
    missing = execute("--", "no-such-command")
    assert missing.returncode == 127 and "no-such-command" in missing.stderr
    for words in ["--isa", "z80"], ["--report", tmp_path / "absent/report"]:
        refused = execute(*words, "--", "echo", "ran")
        assert refused.returncode == 1 and not refused.stdout and str(words[1]) in refused.stderr


def test_flags_go_over_the_environments_options():
    result = execute("--slots", "5", "--", "printenv", "FTGEN_OPTIONS", FTGEN_OPTIONS='{"slots": 9, "policy": "lru"}')
    assert json.loads(result.stdout).items() >= {"slots": 5, "policy": "lru"}.items()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("handled", [True, False])
def test_signals_reach_the_command(number, handled):
    script = f"trap 'exit 3' {int(number)}; " * handled + "echo ready; while :; do sleep 0.05; done"
    # A background job inherits SIGINT as ignored, and one under nohup SIGHUP.
    command = ["env", "--default-signal", FTGEN, "exec", "--", "sh", "-c", script]
    process = subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE)
    process.stdout.readline()
    process.send_signal(number)
    assert process.wait(10) == (3 if handled else -number)


def test_it_runs_from_a_folder_that_the_loader_cannot_name(tmp_path):
    folder = tmp_path / "two words: é"
    folder.mkdir()
    program = shutil.copy(FTGEN, folder)
    assert "cargo build --release" in execute("--", "true", program=program).stderr
    shutil.copy(FTGEN.with_name("libftgen_ggml.so"), folder)
    assert "libftgen_ggml.so" in execute("--", "cat", "/proc/self/maps", program=program).stdout
