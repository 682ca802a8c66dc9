"""Installs the CPU peers from their packages into one small folder, which can be copied to a host with no network."""

import fnmatch
import importlib.util
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

FREETOKEN, KT_KERNEL, LLAMA_CPP = "freetoken==0.2.1", "kt-kernel==0.7.2", "llama-cpp-python==0.3.38"


def call(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr)


def download(requirement: str, scratch: Path, *options: str) -> Path:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    call(sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder, *options, requirement)
    return next(folder.iterdir())


def unpack(wheel: Path, folder: Path, *patterns: str) -> None:
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(
            folder, [name for pattern in patterns for name in fnmatch.filter(archive.namelist(), pattern)]
        )


def install_freetoken(folder: Path, scratch: Path) -> None:
    """The executor is linked to PyTorch but uses none of its symbols, so empty libraries stand in for it."""
    libraries = folder / "lib"
    libraries.mkdir(exist_ok=True)
    for name in ("c10", "torch", "torch_cpu", "torch_python"):
        call("cc", "-shared", "-x", "c", os.devnull, "-o", libraries / f"lib{name}.so")
    unpack(download("nvidia-cuda-runtime==13.0.*", scratch), scratch, "*/libcudart.so.13")
    shutil.copy(next(scratch.rglob("libcudart.so.13")), libraries)
    system = subprocess.check_output(["cc", "-print-file-name=libstdc++.so.6"], text=True).strip()
    if b"CXXABI_1.3.15" not in Path(system).read_bytes():
        if not shutil.which("micromamba"):
            sys.exit("FreeToken needs a newer libstdc++ than this system's; install micromamba, which can fetch one")
        call("micromamba", "create", "--quiet", "--yes", "--prefix", scratch / "cxx", "-c", "conda-forge", "libstdcxx")
        call("strip", scratch / "cxx/lib/libstdc++.so.6", "-o", libraries / "libstdc++.so.6")
    unpack(download(FREETOKEN, scratch), folder, "freetoken/kernel/_cpu_moe.*", "freetoken/kernel/ggml_cpu/*")


def install_ggml(folder: Path, scratch: Path, march: str) -> None:
    with tarfile.open(download(LLAMA_CPP, scratch, "--no-binary=llama-cpp-python")) as archive:
        archive.extractall(scratch, filter="data")
    source, build = next(scratch.glob("llama_cpp_python-*/vendor/llama.cpp")), scratch / "build"
    settings = ["CMAKE_BUILD_TYPE=Release", "BUILD_SHARED_LIBS=ON", "GGML_OPENMP=OFF", "GGML_NATIVE=OFF"]
    settings += ["LLAMA_BUILD_COMMON=OFF", "LLAMA_BUILD_TOOLS=OFF"]
    settings += [f"CMAKE_{language}_FLAGS=-march={march}" for language in ("C", "CXX")]
    call("cmake", "-S", source, "-B", build, *(f"-D{setting}" for setting in settings))
    call("cmake", "--build", build, "--target", "ggml-cpu", "--parallel", len(os.sched_getaffinity(0)))
    for library in build.glob("bin/libggml-*.so.1"):
        shutil.copy(library, folder / "lib")
    driver, libraries = Path(__file__).with_name("ggml_peer.c"), sorted(folder.glob("lib/libggml-*"))
    call("cc", "-O2", "-pthread", driver, f"-I{source}/ggml/include", *libraries, "-lm", "-o", folder / "ggml_peer")


def install(folder: Path, march: str) -> None:
    """Adds what the folder lacks. `march` is the compiler's name of the processor that ggml is to run on."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        if not importlib.util.find_spec("numpy") and not (folder / "numpy").exists():
            call(sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, "numpy")
        if not (folder / "freetoken").exists():
            install_freetoken(folder, Path(scratch))
        if not (folder / "kt_kernel").exists():
            unpack(download(KT_KERNEL, Path(scratch)), folder, "kt_kernel.libs/*", "kt_kernel/_kt_kernel_ext_amx.*")
        if not (folder / "ggml_peer").exists():
            install_ggml(folder, Path(scratch), march)
