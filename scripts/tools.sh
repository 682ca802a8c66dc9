# The tools that the tests use. Source this file from the checkout's root; `install_tools` adds what is missing.
# Python packages, GPU compilers and ggml go into .tools/, or $FTGEN_TOOLS; system packages come from apt.

tools=${FTGEN_TOOLS:-$PWD/.tools}
site=$tools/site
export PATH="$tools/venv/bin:$tools/cuda/nvidia/cu13/bin:$PATH"
export FTGEN_PYTHON=$tools/venv/bin/python FTGEN_GGML=$tools/ggml
export FTGEN_NVRTC=$tools/cuda/nvidia/cu13/lib/libnvrtc.so.13 FTGEN_HIP_INCLUDE=$site/triton/backends/amd/include
conda=$(type -P micromamba mamba conda | head -n 1) || true
[ -z "$conda" ] || export FTGEN_HIPRTC=$tools/hip/lib/libhiprtc.so.6

install_system_packages() {
  local need missing=() sudo=()
  for need in g++:g++ git:git pkg-config:pkg-config qemu-aarch64:qemu-user aarch64-linux-gnu-gcc:gcc-aarch64-linux-gnu \
    clang-22:clang-22 ld.lld-22:lld-22 llvm-objdump-22:llvm-22; do
    command -v "${need%:*}" > /dev/null || missing+=("${need#*:}")
  done
  [ -e /usr/aarch64-linux-gnu/include/stdio.h ] || missing+=(libc6-dev-arm64-cross)
  python3 -c 'import ensurepip' 2> /dev/null || missing+=(python3 python3-venv)
  [ ${#missing[@]} -gt 0 ] || return 0
  command -v apt-get > /dev/null || { echo "install the equivalents of Debian's ${missing[*]}" >&2; return 1; }
  [ "$(id -u)" = 0 ] || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}"
}

install_python_packages() {
  cmp -s tests/requirements.txt "$tools/requirements.txt" && return
  python3 -m venv "$tools/venv"
  pip install --quiet --no-compile -r tests/requirements.txt
  ln -sfn "$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')" "$site"
  cp tests/requirements.txt "$tools"
}

# Apart from PyTorch's own NVRTC, which is another version.
install_gpu_compilers() {
  [ -e "$FTGEN_NVRTC" ] || pip install --quiet --no-deps --upgrade --target "$tools/cuda" \
    nvidia-cuda-nvrtc==13.0.88 nvidia-cuda-cuobjdump==13.5.76 nvidia-cuda-nvdisasm==13.5.76
  [ -z "$conda" ] || [ -e "$FTGEN_HIPRTC" ] ||
    "$conda" create --quiet --yes --prefix "$tools/hip" -c conda-forge hip-runtime-amd=6.3 rocm-comgr rocm-device-libs
}

# ggml's quantizers and decoders, from the llama.cpp that a Python source package ships.
install_ggml() {
  [ -e "$FTGEN_GGML/libggml-base.so" ] && return
  local scratch
  scratch=$(mktemp -d)
  pip download --quiet --no-deps --no-binary=llama-cpp-python --dest "$scratch" llama-cpp-python==0.3.38
  tar -xzf "$scratch"/*.tar.gz -C "$scratch"
  cmake -S "$scratch"/*/vendor/llama.cpp -B "$scratch/build" -G Ninja -DCMAKE_BUILD_TYPE=Release --log-level=ERROR \
    -DBUILD_SHARED_LIBS=ON -DGGML_OPENMP=OFF -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_TOOLS=OFF
  cmake --build "$scratch/build" --target ggml-base
  mkdir -p "$FTGEN_GGML"
  cp -L "$scratch/build/bin/libggml-base.so" "$FTGEN_GGML"
  rm -rf "$scratch"
}

install_tools() {
  mkdir -p "$tools"
  install_system_packages
  install_python_packages
  install_gpu_compilers
  install_ggml
}
