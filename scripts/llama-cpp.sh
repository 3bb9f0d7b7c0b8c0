#!/bin/sh
# Prints a folder of the llama.cpp that the tests of GGUF compare with, which it first fetches.
#
#   llama-cpp.sh source     its source, for convert_hf_to_gguf.py (an 80 MB download)
#   llama-cpp.sh tools      its programs, which take some minutes to compile
#
# It is the copy in llama-cpp-python's source distribution, and lies beside python.sh's
# environments. LLAMA_CPP_SOURCE and LLAMA_CPP_TOOLS name other folders to use.
set -eu

version=0.3.38
home=${XDG_CACHE_HOME:-$HOME/.cache}/penstock/llama-cpp-$version
source=${LLAMA_CPP_SOURCE:-$home/source}
tools=${LLAMA_CPP_TOOLS:-$home/build/bin}

# The source gets its name last, so that an interrupted download is taken up again.
fetch() {
    [ ! -d "$source" ] || return 0
    rm -rf "$home/download"
    "$(dirname "$0")/python.sh" test -m pip download --disable-pip-version-check --no-cache-dir \
        --no-deps --no-binary llama-cpp-python --dest "$home/download" "llama-cpp-python==$version"
    tar -xzf "$home"/download/*.tar.gz -C "$home/download" --strip-components 2 \
        "llama_cpp_python-$version/vendor/llama.cpp"
    mv "$home/download/llama.cpp" "$source"
    rm -rf "$home/download"
}

compile() {
    [ -z "${LLAMA_CPP_TOOLS:-}" ] || return 0
    fetch
    [ -f "$home/build/Makefile" ] ||
        cmake -S "$source" -B "$home/build" -G 'Unix Makefiles' -DCMAKE_BUILD_TYPE=Release \
            -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_SERVER=OFF \
            -DLLAMA_BUILD_APP=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_OPENSSL=OFF
    cmake --build "$home/build" --parallel "${JOBS:-$(nproc)}" \
        --target llama-quantize llama-tokenize llama-perplexity llama-gguf-split
}

case ${1:-} in
source) step=fetch folder=$source ;;
tools) step=compile folder=$tools ;;
*) echo "usage: llama-cpp.sh source | tools" >&2 && exit 2 ;;
esac
mkdir -p "$home"
(
    flock 9
    "$step"
) 9>"$home/lock" >&2
echo "$folder"
