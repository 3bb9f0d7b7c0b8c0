#!/bin/bash
# Builds with ThreadSanitizer, runs the tests that have threads, and fails on any report.
#
#   test-threads.sh          C tests, a short soak, the kernels and the server's Python tests
#   test-threads.sh quick    only the pool's test and that soak
set -euo pipefail
cd "$(dirname "$0")/.."

export BUILD=build-tsan
c_tests=(test_pool)
drivers=()
python_tests=()
if [[ ${1-} != quick ]]; then
    c_tests+=(test_engine test_requests)
    drivers=(scripted_server logits)
    python_tests=(tests/python/test_{server_*,openai_*,anthropic,responses}.py
        tests/python/test_{llama,embedding}_routes.py)
fi

scripts/packages.sh require build test
cmake -S . -B $BUILD --log-level=WARNING -DPENSTOCK_SANITIZE_THREADS=ON -DPENSTOCK_TESTS=ON \
    -DPENSTOCK_GPU=none
cmake --build $BUILD --parallel "${JOBS:-$(nproc)}" --target penstock "${c_tests[@]}" "${drivers[@]}"

# Each process writes its reports to a file here, so none is lost with a server that a test kills.
reports=$PWD/$BUILD/reports
rm -rf "$reports"
mkdir "$reports"
export TSAN_OPTIONS="log_path='$reports/report'"

status=0
for test in "${c_tests[@]}"; do
    "$BUILD/tests/$test" || status=1
done
scripts/python.sh test bench/soak.py --quick --penstock $BUILD/penstock || status=1
if ((${#python_tests[@]})); then
    # Of the kernels, only the portable ones are instrumented.
    $BUILD/penstock selftest --device cpu --kernels portable --threads 3 --quick \
        --check-timeout 3000 || status=1
    # The test left out runs a trained model on `ref`, which would take minutes.
    scripts/python.sh test -m pytest -q "${python_tests[@]}" -k 'not as_in_transformers' || status=1
fi

if [[ $(ls "$reports") ]]; then
    cat "$reports"/*
    echo "FAILED: ThreadSanitizer's reports are in $reports"
    exit 1
fi
echo 'ThreadSanitizer reported nothing'
exit $status
