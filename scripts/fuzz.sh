#!/bin/bash
# fuzz.sh [SECONDS [TARGET...]]   runs each target under libFuzzer, for ten minutes by default
set -euo pipefail
cd "$(dirname "$0")/.."

seconds=${1:-600}
targets=("${@:2}")
((${#targets[@]})) || mapfile -t targets < <(ls tests/fuzz/seeds)
build=build-fuzz

scripts/packages.sh require build test fuzz
cmake -S . -B $build --log-level=WARNING -DCMAKE_C_COMPILER=clang -DCMAKE_BUILD_TYPE=Fuzz \
    -DCMAKE_C_FLAGS_FUZZ=-O1 -DPENSTOCK_SANITIZE=ON -DPENSTOCK_TESTS=ON -DPENSTOCK_GPU=none \
    -DPENSTOCK_LIBFUZZER=ON
cmake --build $build --target fuzz --parallel "${JOBS:-$(nproc)}"

failed=()
for target in "${targets[@]}"; do
    # The corpus stays, so that the next run goes on from here.
    mkdir -p "$build/corpus/$target" "$build/failures/$target"
    log=$build/$target.log
    if $build/tests/fuzz/fuzz "--$target" -max_total_time="$seconds" -max_len=4096 -timeout=60 \
        -rss_limit_mb=4096 -dict="tests/fuzz/dictionaries/$target.dict" \
        -artifact_prefix="$build/failures/$target/" \
        "$build/corpus/$target" "tests/fuzz/seeds/$target" >"$log" 2>&1; then
        echo "$target: $(tail -n 1 "$log")"
    else
        echo "$target: FAILED; see $log and $build/failures/$target"
        failed+=("$target")
    fi
done
((${#failed[@]} == 0))
