"""Builds driver.cpp for an installation of llama.cpp, or ik_driver.cpp for one of that fork, and talks to it."""

from __future__ import annotations

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO


def build(prefix: Path) -> Path:
    """`prefix` has llama.cpp's `include` and `lib`. The program goes into `lib`, where ggml then seeks backends."""
    is_fork = not (prefix / "lib/libggml-base.so").exists()
    source = Path(__file__).with_name("ik_driver.cpp" if is_fork else "driver.cpp")
    program = prefix / "lib/ftgen-driver"
    if program.exists() and program.stat().st_mtime > source.stat().st_mtime:
        return program
    header = (prefix / "include/llama.h").read_text()
    features = {"moe_cache_size": "-DHAS_MOE_CACHE", "llama_set_adapters_lora": "-DHAS_ADAPTER_LISTS"}
    features["llama_set_warmup("] = "-DHAS_WARM_UP"
    flags = [flag for name, flag in features.items() if name in header]
    flags += [
        f"-I{prefix}/include",
        f"-L{prefix}/lib",
        "-Wl,-rpath,$ORIGIN,--disable-new-dtags,--allow-shlib-undefined",
    ]
    libraries = ["-lllama", "-lggml", *([] if is_fork else ["-lggml-base"]), "-pthread", "-ldl", "-rdynamic"]
    subprocess.run(["g++", "-std=c++17", "-O1", "-w", source, *flags, *libraries, "-o", program], check=True)
    return program


class Driver:
    """A running driver. `wrapper` is what goes before its command, such as `ftgen exec --`."""

    def __init__(
        self,
        program: Path,
        model: Path,
        settings: Mapping[str, float],
        wrapper: Sequence[str | Path] = (),
        environment: Mapping[str, str] | None = None,
        errors: IO[str] | None = None,
    ) -> None:
        command = [*wrapper, program, model, *(f"{name}={value}" for name, value in settings.items())]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, text=True, env=environment)

    def ask(self, command: str) -> float:
        assert self.process.stdin and self.process.stdout
        print(command, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        if not answer:
            raise RuntimeError(f"the driver ended with {self.process.wait()} at `{command}`")
        return float(answer)

    def close(self) -> None:
        self.process.communicate()
        if self.process.returncode:
            raise RuntimeError(f"the driver ended with {self.process.returncode}")
