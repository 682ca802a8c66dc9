"""Every way to install ftgen, used from outside the checkout. Each runs the token of `examples/`.

They build without optimization, in one target folder, so that they share their dependencies.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from gguf import GGMLQuantizationType as Kind

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "benches/llama_cpp"))

import driver  # noqa: E402
import models  # noqa: E402

CRATES = ["ftgen", *(f"ftgen-{name}" for name in ("checkpoint", "codegen", "core", "formats", "runtime", "templates"))]
CONFIG = dict(model_type="mixtral", hidden_size=128, intermediate_size=64, num_hidden_layers=1, hidden_act="silu")
CONFIG |= dict(num_local_experts=4, num_experts_per_tok=2)
WITHOUT_LLVM = {"FTGEN_LLVM": "absent"}


def run(*command, cwd=ROOT, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("FTGEN_", "LLVM_"))}
    environment |= {
        "FTGEN_TOOLS": str(Path(os.environ["FTGEN_LLAMA_CPP"]).parent),
        "FTGEN_CACHE": str(ROOT / "target/kernel-cache"),
    }
    environment |= {"CARGO_TARGET_DIR": str(ROOT / "target"), "CARGO_PROFILE_DEV_DEBUG": "false"}
    environment |= variables
    result = subprocess.run([str(word) for word in command], cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build_bundle(ftgen, folder):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    report = json.loads(run(ftgen, "build", "config.json", "-o", "bundle", "--json", cwd=folder))
    assert report["checks"]
    return folder / "config.json", folder / "bundle"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The model and the bundle that `cargo install --git` of the working tree builds."""
    folder = tmp_path_factory.mktemp("installed")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).exists():
            (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / "source" / name)
    for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]):
        run("git", *words, cwd=folder / "source")
    url = (folder / "source").as_uri()
    run("cargo", "install", "--debug", "--locked", "--git", url, "ftgen", "--root", folder, cwd=folder)
    return build_bundle(folder / "bin/ftgen", folder)


@pytest.fixture(scope="module")
def packaged(tmp_path_factory):
    """The crates as `cargo package` makes them, and cargo's options to use them in place of the registry's."""
    folder = tmp_path_factory.mktemp("crates")
    run("cargo", "package", "--no-verify", "--allow-dirty", *(f"--package={name}" for name in CRATES))
    version = run("cargo", "pkgid").strip().rpartition("@")[2].rpartition("#")[2]
    for name in CRATES:
        with tarfile.open(ROOT / f"target/package/{name}-{version}.crate") as archive:
            archive.extractall(folder, filter="tar")
        (folder / f"{name}-{version}").rename(folder / name)
    return folder, [f'--config=patch.crates-io.{name}.path="{folder / name}"' for name in CRATES[1:]]


@pytest.fixture(scope="module")
def expected(installed, packaged, tmp_path_factory):
    """From an outside crate that depends on the packaged runtime alone, with no LLVM to be found."""
    folder, (_, patches) = tmp_path_factory.mktemp("outside"), packaged
    (folder / "src").mkdir()
    shutil.copy(ROOT / "examples/bundle.rs", folder / "src/main.rs")
    shutil.copy(ROOT / "Cargo.lock", folder)
    manifest = '[package]\nname = "outside"\nedition = "2024"\n[dependencies]\nftgen-runtime = "*"\n'
    (folder / "Cargo.toml").write_text(manifest)
    tree = run("cargo", "tree", *patches, "--prefix=none", cwd=folder)
    assert not {"inkwell", "llvm-sys", "tera"} & set(tree.split())
    y = json.loads(run("cargo", "run", *patches, "--", *installed, cwd=folder, **WITHOUT_LLVM))
    assert all(y)
    return pytest.approx(y, rel=1e-6)


def test_the_packaged_crates_build_the_same_bundle(installed, packaged, tmp_path):
    folder, patches = packaged
    shutil.copy(ROOT / "Cargo.lock", folder / "ftgen")
    run("cargo", "install", *patches, "--debug", "--locked", "--path", folder / "ftgen", "--root", tmp_path, cwd=folder)
    _, bundle = build_bundle(tmp_path / "bin/ftgen", tmp_path)
    assert (bundle / "manifest.json").read_text() == (installed[1] / "manifest.json").read_text()


def test_the_c_example_links_both_ways(installed, expected, tmp_path):
    model, bundle = installed
    run(ROOT / "bindings/c/install", tmp_path, "dev")
    flags = run(
        "pkg-config", "--cflags", "--libs", "--static", "ftgen", PKG_CONFIG_PATH=str(tmp_path / "lib/pkgconfig")
    )
    for libraries, options in [(flags, {}), (flags.replace("-lftgen", "-l:libftgen.a"), {"bundle": str(bundle)})]:
        run(
            "cc", "-Wall", "-Wextra", "-Werror", ROOT / "examples/layer.c", *libraries.split(), "-o", tmp_path / "layer"
        )
        variables = WITHOUT_LLVM if options else {"LD_LIBRARY_PATH": str(tmp_path / "lib")}
        output = json.loads(run(tmp_path / "layer", model, json.dumps(options), cwd=tmp_path, **variables))
        assert output["y"] == expected
        assert output["report"]["threads"] > 0
    refusal = subprocess.run([tmp_path / "layer", model, '{"backend": 7}'], capture_output=True, text=True)
    assert (refusal.returncode, refusal.stderr[:17]) == (1, "error 1: options:")

    program = tmp_path / "handover"
    run("cc", "-Wall", "-Wextra", "-Werror", ROOT / "examples/handover.c", *flags.split(), "-lm", "-o", program)
    output = json.loads(run(program, cwd=tmp_path, LD_LIBRARY_PATH=str(tmp_path / "lib")))
    assert abs(output["own"]) > 0.01
    assert output == {"ftgen": pytest.approx(output["own"], rel=2.5e-2), "own": output["own"], "calls": 2, "tokens": 3}


TOKEN = """
import sys, ftgen, numpy
x = (numpy.arange(128, dtype="f")[None] % 7) - 3
print(ftgen.Experts(sys.argv[1], bundle=sys.argv[2] or None).forward(0, x, [[0, 1]], [[0.75, 0.25]])[0, :3].tolist())
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The wheel and the archive."""
    if not any(map(shutil.which, ["micromamba", "mamba", "conda"])):
        pytest.skip("a release is built with conda-forge's tools, which need conda or micromamba")
    folder = tmp_path_factory.mktemp("dist")
    run(ROOT / "scripts/dist", "--profile", "dev", "--output", folder)
    (wheel,), (archive,) = folder.glob("ftgen-*-abi3-manylinux_2_28_*.whl"), folder.glob("ftgen-*.tar.xz")
    return wheel, archive


def newcomer(home, *command, **variables):
    """With an empty home, and no program to be found by name: no Rust, and no compiler."""
    environment = {"HOME": str(home), "PATH": str(home / "nothing"), **variables}
    result = subprocess.run([str(word) for word in command], cwd=home, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def assert_the_command_works(ftgen, home, bundle):
    findings = {
        finding["name"]: finding for finding in json.loads(newcomer(home, *ftgen, "doctor", "--json"))["findings"]
    }
    assert str(home) in findings["LLVM"]["detail"] and str(home) in findings["ggml plug-in"]["detail"]
    newcomer(home, *ftgen, "build", bundle.parent / "config.json", "-o", "bundle")
    objects = {file.name: file.read_bytes() for file in bundle.glob("*.o")}
    assert objects and objects == {file.name: file.read_bytes() for file in (home / "bundle").glob("*.o")}

    shape = models.Geometry("qwen3moe", 1, 256, 256, 4, 2, 4, 2, 64, 512, Kind.Q8_0, models.Q4_K_M)
    wrapper = [*ftgen, "exec", "--report", home / "report", "--"]
    program = driver.build(Path(os.environ["FTGEN_LLAMA_CPP"]) / "source")
    llama = driver.Driver(program, models.write(home / "model.gguf", shape), {}, wrapper, {"HOME": str(home)}, None)
    llama.ask("run 1 2")
    llama.close()
    assert json.loads((home / "report").read_text())["steps"] > 0


def test_the_wheel_is_all_the_set_up(release, installed, expected, tmp_path):
    model, bundle = installed
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run(python, "-m", "pip", "install", "--no-compile", f"{release[0]}[cuda12]")
    assert json.loads(newcomer(tmp_path, python, "-c", TOKEN, model, "")) == expected
    # Now the kernel is cached.
    assert json.loads(newcomer(tmp_path, python, "-c", TOKEN, model, "", **WITHOUT_LLVM)) == expected
    assert "NVRTC 12" in newcomer(tmp_path, python, "-m", "ftgen", "doctor")
    assert_the_command_works([tmp_path / "venv/bin/ftgen"], tmp_path, bundle)
    (notices,) = tmp_path.glob("venv/lib/*/site-packages/ftgen-*.dist-info/licenses/THIRD-PARTY.txt")
    assert all(name in notices.read_text() for name in ("LLVM Exceptions", "inkwell", "rayon"))


def test_the_archive_is_all_the_set_up(release, installed, expected, tmp_path):
    shutil.unpack_archive(release[1], tmp_path, filter="tar")
    (prefix,) = tmp_path.glob("ftgen-*")
    flags = run("pkg-config", "--cflags", "--libs", "ftgen", PKG_CONFIG_PATH=str(prefix / "lib/pkgconfig")).split()
    run("cc", ROOT / "examples/layer.c", *flags, f"-Wl,-rpath,{prefix / 'lib'}", "-o", tmp_path / "layer")
    assert json.loads(newcomer(tmp_path, tmp_path / "layer", installed[0], "{}"))["y"] == expected
    assert_the_command_works([prefix / "bin/ftgen"], tmp_path, installed[1])


def test_pip_builds_the_library_from_the_source(installed, expected, tmp_path):
    """It leaves the package in target/wheel, for its own tests."""
    run("maturin", "build", "--locked", "--out", tmp_path, cwd=ROOT / "bindings/python")
    (wheel,) = tmp_path.glob("ftgen-*-abi3-*.whl")
    site = ROOT / "target/wheel"
    shutil.rmtree(site, ignore_errors=True)
    shutil.unpack_archive(wheel, site, "zip")
    assert (site / "ftgen/py.typed").exists()
    variables = {"PYTHONPATH": str(site), **WITHOUT_LLVM}
    assert json.loads(newcomer(tmp_path, sys.executable, "-c", TOKEN, *installed, **variables)) == expected


def test_an_install_without_the_plug_in_says_how_to_get_it(installed):
    refusal = subprocess.run([installed[0].parent / "bin/ftgen", "exec", "--", "true"], capture_output=True, text=True)
    assert refusal.returncode == 1 and "wheel" in refusal.stderr


LINKED = """
[package]
name = "linked"
edition = "2024"
[dependencies]
ftgen-runtime = { version = "*", default-features = false, features = ["cuda-linked"] }
cudarc = { version = "0.19", default-features = false, features = ["dynamic-linking", "cuda-12080"] }
"""


def test_the_runtime_builds_beside_a_cudarc_that_the_application_links(packaged, tmp_path):
    (tmp_path / "src").mkdir()
    shutil.copy(ROOT / "examples/bundle.rs", tmp_path / "src/main.rs")
    shutil.copy(ROOT / "Cargo.lock", tmp_path)
    (tmp_path / "Cargo.toml").write_text(LINKED)
    # cudarc wants a toolkit's folder to link against, and checking links nothing.
    run("cargo", "check", *packaged[1], cwd=tmp_path, CUDA_HOME=str(tmp_path))
    features = run("cargo", "tree", *packaged[1], "--edges=features", "--invert=cudarc", cwd=tmp_path)
    assert "dynamic-linking" in features
    assert "dynamic-loading" not in features


def test_the_library_needs_none_of_the_commands_crates():
    tree = run("cargo", "tree", "--package=ftgen", "--no-default-features", "--edges=normal", "--prefix=none")
    assert not {"clap", "plotters", "indicatif"} & set(tree.split())
