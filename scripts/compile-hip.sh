#!/bin/sh
# Compiles the GPU tree for three AMD chips, and checks their code. Nothing is run, and no card is
# needed.
set -eu
cd "$(dirname "$0")/.."

scripts/packages.sh install build hip

# Debian 12's rocm-device-libs (5.2) knows neither gfx942 nor gfx1151, so conda-forge's is used.
version=6.4.3
libraries=${XDG_CACHE_HOME:-$HOME/.cache}/penstock/rocm-device-libs-$version
if [ ! -f "$libraries/installed" ]; then
    if ! command -v micromamba >/dev/null; then
        echo "The HIP build needs micromamba on the PATH, to install rocm-device-libs $version" >&2
        exit 1
    fi
    rm -rf "$libraries"
    micromamba create -y -q -p "$libraries" -c conda-forge --no-deps "rocm-device-libs=$version"
    touch "$libraries/installed"
fi

cmake -S . -B build-hip -DPENSTOCK_WERROR=ON -DPENSTOCK_GPU=hip \
    -DPENSTOCK_HIP_COMPILER=clang++-22 \
    -DPENSTOCK_HIP_DEVICE_LIBS="$libraries/lib/amdgcn/bitcode" \
    -DPENSTOCK_HIP_ARCHITECTURES='gfx1151;gfx942;gfx950'
cmake --build build-hip --parallel "$(nproc)" --target penstock_gpu
"${PYTHON:-python3}" scripts/check_amd_code.py build-hip/hip_*.o
