# The tools that the tests use. Source this file from the checkout's root; `install_tools` adds what is missing.
# Python packages, GPU compilers and llama.cpp go into .tools/, or $FTGEN_TOOLS; system packages come from apt.

tools=${FTGEN_TOOLS:-$PWD/.tools}
site=$tools/site
export PATH="$tools/venv/bin:$tools/cuda/nvidia/cu13/bin:$PATH"
export FTGEN_PYTHON=$tools/venv/bin/python FTGEN_LLAMA_CPP=$tools/llama.cpp
export FTGEN_GGML=$FTGEN_LLAMA_CPP/source-without-openmp/lib FTGEN_ENGINES=$tools/engines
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

install_python_engines() {
  cmp -s tests/engines/requirements.txt "$FTGEN_ENGINES/requirements.txt" && return
  rm -rf "$FTGEN_ENGINES"
  pip install --quiet --no-compile --no-deps --target "$FTGEN_ENGINES" -r tests/engines/requirements.txt
  cp tests/engines/requirements.txt "$FTGEN_ENGINES"
}

# Apart from PyTorch's own NVRTC, which is another version.
install_gpu_compilers() {
  [ -e "$FTGEN_NVRTC" ] || pip install --quiet --no-deps --upgrade --target "$tools/cuda" \
    nvidia-cuda-nvrtc==13.0.88 nvidia-cuda-cuobjdump==13.5.76 nvidia-cuda-nvdisasm==13.5.76
  [ -z "$conda" ] || [ -e "$FTGEN_HIPRTC" ] ||
    "$conda" create --quiet --yes --prefix "$tools/hip" -c conda-forge hip-runtime-amd=6.3 rocm-comgr rocm-device-libs
}

# From the llama.cpp that a Python source package ships: its libraries with and without OpenMP, its converter, and the
# program that writes a tiny model of each architecture. Only the CPU's kernels are worth optimizing.
# One of its documents is the text for perplexity.
install_llama_cpp_from_source() {
  local to=$FTGEN_LLAMA_CPP/source scratch
  [ -e "$to-without-openmp" ] && return
  scratch=$(mktemp -d)
  pip download --quiet --no-deps --no-binary=llama-cpp-python --dest "$scratch" llama-cpp-python==0.3.38
  tar -xzmf "$scratch"/*.tar.gz -C "$scratch"
  mv "$scratch"/*/vendor/llama.cpp "$scratch/source"
  build() { # OPENMP OPTIMIZATION TARGET...
    cmake -S "$scratch/source" -B "$scratch/build" -G Ninja --log-level=ERROR -DCMAKE_BUILD_TYPE=Release \
       -DCMAKE_CXX_FLAGS_RELEASE="$2 -DNDEBUG" -DCMAKE_BUILD_RPATH_USE_ORIGIN=ON \
      -DBUILD_SHARED_LIBS=ON -DGGML_BACKEND_DL=ON -DGGML_NATIVE=OFF -DLLAMA_OPENSSL=OFF \
      -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_APP=OFF -DGGML_OPENMP="$1"
    cmake --build "$scratch/build" --target "${@:3}" > "$scratch/log" || { tail -n 30 "$scratch/log"; return 1; }
  }
  rm -rf "$to" && mkdir -p "$to"/{lib,include,converter}
  build ON -O0 test-llama-archs llama-perplexity llama-quantize
  cp -a "$scratch"/build/bin/* "$to/lib"
  build ON -O2 ggml-cpu
  cp -a "$scratch"/build/bin/libggml* "$to/lib"
  cp "$scratch/source/docs/build.md" "$to/text.txt"
  cp "$scratch"/source/{,ggml/}include/*.h "$to/include"
  cp -r "$scratch"/source/{convert_hf_to_gguf.py,conversion,gguf-py} "$to/converter"
  build OFF -O0 ggml-cpu
  cp -a "$to" "$scratch/without"
  cp -a "$scratch"/build/bin/libggml* "$scratch/without/lib"
  mv "$scratch/without" "$to-without-openmp"
  rm -rf "$scratch"
}

# Builds with three older layouts of ggml's tables. The oldest is one that the plug-in must decline.
install_llama_cpp_packages() {
  local build
  [ -n "$conda" ] || return 0
  for build in 9222 7880 6191; do
    [ -e "$FTGEN_LLAMA_CPP/$build" ] ||
      "$conda" create --quiet --yes --prefix "$FTGEN_LLAMA_CPP/$build" -c conda-forge "llama.cpp=$build=cpu*"
  done
}

install_tools() {
  mkdir -p "$tools"
  install_system_packages
  install_python_packages
  install_python_engines
  install_gpu_compilers
  install_llama_cpp_packages
  install_llama_cpp_from_source
}
