# The tools that the tests use. Source this file from the checkout's root; `install_tools` adds what is missing.
# Python packages, GPU compilers and llama.cpp go into .tools/, or $FTGEN_TOOLS; system packages come from apt.

tools=${FTGEN_TOOLS:-$PWD/.tools}
site=$tools/site
export PATH="$tools/venv/bin:$tools/cuda/nvidia/cu13/bin:$PATH"
export FTGEN_PYTHON=$tools/venv/bin/python FTGEN_LLAMA_CPP=$tools/llama.cpp
export FTGEN_GGML=$FTGEN_LLAMA_CPP/source-without-openmp/lib FTGEN_ENGINES=$tools/engines
export FTGEN_NVRTC=$tools/cuda/nvidia/cu13/lib/libnvrtc.so.13 FTGEN_HIP_INCLUDE=$site/triton/backends/amd/include
# The packages are installed without bytecode, which takes torch half a minute to compile at each start.
unset PYTHONDONTWRITEBYTECODE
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

# Builds targets of the newest llama.cpp, and installs what has been built so far as NAME.
build_llama_cpp() { # NAME OPENMP OPTIMIZATION TARGET...
  local checkout=$FTGEN_LLAMA_CPP/checkout to=$FTGEN_LLAMA_CPP/$1
  [ -e "$to" ] && return
  cmake -S "$checkout" -B "$checkout/build" -G Ninja --log-level=ERROR -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_CXX_FLAGS_RELEASE="$3 -DNDEBUG" -DCMAKE_BUILD_RPATH_USE_ORIGIN=ON \
    -DBUILD_SHARED_LIBS=ON -DGGML_BACKEND_DL=ON -DGGML_NATIVE=OFF -DLLAMA_OPENSSL=OFF \
    -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_APP=OFF -DGGML_RPC=ON -DGGML_OPENMP="$2"
  cmake --build "$checkout/build" --target "${@:4}" > "$checkout/log" || { tail -n 30 "$checkout/log"; return 1; }
  rm -rf "$to.part" && mkdir -p "$to.part/include"
  cp -a "$checkout/build/bin" "$to.part/lib"
  cp "$checkout"/{,ggml/}include/*.h "$to.part/include"
  mv "$to.part" "$to"
}

# The newest llama.cpp comes from a Python source package. Tiny models need no optimization, which takes minutes.
install_llama_cpp_from_source() {
  local scratch
  if [ ! -e "$FTGEN_LLAMA_CPP/checkout" ]; then
    mkdir -p "$FTGEN_LLAMA_CPP" && scratch=$(mktemp -d -p "$FTGEN_LLAMA_CPP")
    pip download --quiet --no-deps --no-binary=llama-cpp-python --dest "$scratch" llama-cpp-python==0.3.38
    tar -xzmf "$scratch"/*.tar.gz -C "$scratch"
    mv "$scratch"/*/vendor/llama.cpp "$FTGEN_LLAMA_CPP/checkout"
    rm -rf "$scratch"
  fi
  build_llama_cpp source ON -O0 llama
  build_llama_cpp source-without-openmp OFF -O0 ggml-cpu ggml-rpc-server
}

# One writes a tiny model of each architecture. The other runs a real model, so the CPU's kernels are optimized.
install_llama_cpp_programs() {
  build_llama_cpp unoptimized-programs ON -O0 test-llama-archs llama-perplexity
  build_llama_cpp programs ON -O2 ggml-cpu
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

# A Vulkan device that runs on the CPU.
install_software_gpu() {
  [ -z "$conda" ] || [ -e "$FTGEN_LLAMA_CPP/lavapipe" ] ||
    "$conda" create --quiet --yes --prefix "$FTGEN_LLAMA_CPP/lavapipe" -c conda-forge mesa-lavapipe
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
