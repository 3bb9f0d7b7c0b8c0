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
cmake --build $build --parallel "${JOBS:-$(nproc)}" \
    --target penstock penstock_shared test_cpu_products draw_bits | sed '/^\[ *[0-9]*%\]/d'

emulate() {
    qemu-aarch64 -L "$root" -cpu "$@"
}

# selftest PROCESSOR 'THE SET THAT IT MUST CHOOSE' FLAGS...
selftest() {
    local report
    if ! report=$(emulate "$1" $build/penstock selftest --device cpu --threads 1 \
        --check-timeout 3000 "${@:3}") || [[ $report != *"cpu ($2, "* ]]; then
        printf '%s\nFAILED as %s, where %s must run\n' "$report" "$1" "$2"
        exit 1
    fi
    echo "$2 ${*:3}: ${report##*$'\n'}"
}

echo '-- Each processor chooses its set, and runs it against ref'
quick=--quick
[[ ${1-} != all ]] || quick=
selftest cortex-a72 NEON $quick
selftest neoverse-n1 'NEON dotprod' $quick
selftest max 'NEON i8mm' $quick
# The sets share the source of what the quick checks leave out.
for checks in caches models/gpt-oss-q4 models/qwen3-next-q5 models/mixtral-fp8 latent/v32-mtp; do
    selftest max 'NEON i8mm' --only $checks
done

echo '-- Products in every format, and the caps'
emulate max $build/test_cpu_products '*neon*'
for processor in cortex-a72 neoverse-n1 max; do
    emulate $processor $build/test_cpu_products '*cap*'
done
printf 'Matrix instructions: '
aarch64-linux-gnu-objdump -d "$(find $build -name set_neon_i8mm.c.o)" | grep -c mmla

echo "-- The sampler's bits, against this machine's"
cc -O1 -ffp-contract=off -Iinclude -Isrc -o $build/draw_bits_here tests/drivers/draw_bits.c \
    src/backends/sampler/*.c src/measure/selftest/draw_cases.c src/base/{error,memory}.c \
    -D_GNU_SOURCE -lm
$build/draw_bits_here >$build/draws.txt
emulate max $build/draw_bits | diff $build/draws.txt -
echo "$(wc -l <$build/draws.txt) draws agree"
