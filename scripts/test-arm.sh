#!/bin/bash
# Builds the program for 64-bit Arm and tests it under qemu, as three processors.
#
#   test-arm.sh        a part of the self-test on each
#   test-arm.sh all    the whole self-test on each, which takes far longer
set -euo pipefail
cd "$(dirname "$0")/.."

if ! grep -qs '^ID=debian' /etc/os-release; then
    echo "SKIPPED: the tests for Arm, since their libraries come from Debian's own package sources"
    exit
fi
scripts/packages.sh install build arm

# Arm's libraries are unpacked into a folder, so the system's own packages stay as they are.
root=${XDG_CACHE_HOME:-$HOME/.cache}/penstock/arm64-libraries
if [ ! -f "$root/installed" ]; then
    rm -rf "$root"
    mkdir -p "$root"/apt/{lists,archives}/partial
    touch "$root/apt/status"
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
        -o APT::Sandbox::User="$(id -un)" -o Dir::State="$root/apt"
        -o Dir::State::status="$root/apt/status" -o Dir::Cache="$root/apt")
    mapfile -t libraries < <(awk '$1 == "build" && $2 ~ /^lib/ { print $2 }' scripts/packages.sh)
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends "${libraries[@]}" libcmocka-dev
    for package in "$root"/apt/archives/*.deb; do
        dpkg-deb --extract "$package" "$root"
    done
    rm -r "$root/apt"
    touch "$root/installed"
fi

build=build-arm
export PKG_CONFIG_SYSROOT_DIR=$root PKG_CONFIG_LIBDIR=$root/usr/lib/aarch64-linux-gnu/pkgconfig
cmake -S . -B $build --log-level=WARNING -DPENSTOCK_WERROR=ON -DPENSTOCK_GPU=none \
    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_SYSROOT="$root" \
    -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_PROJECT_INCLUDE="$PWD/cmake/arm_tests.cmake"
cmake --build $build --parallel "${JOBS:-$(nproc)}" --target penstock test_cpu_products draw_bits |
    sed '/^\[ *[0-9]*%\]/d'

as() {
    qemu-aarch64 -L "$root" -cpu "$@"
}

# selftest PROCESSOR 'THE SET THAT IT MUST CHOOSE' CHECKS...
selftest() {
    local report
    for checks in "${@:3}"; do
        report=$(as "$1" $build/penstock selftest --device cpu --threads 2 ${checks:+--only $checks}) &&
            grep -q "cpu ($2, " <<<"$report" || {
            printf '%s\nFAILED as %s, where %s should run\n' "$report" "$1" "$2"
            return 1
        }
        echo "$1, $2, $checks: $(tail -n 1 <<<"$report")"
    done
}
