#!/bin/bash
# lint.sh format   reformats the sources
# lint.sh check    runs every check, the quick ones first, and fails at the end if any did
set -euo pipefail
cd "$(dirname "$0")/.."

folders=()
for folder in include src tests bench scripts python examples; do
    [[ ! -d $folder ]] || folders+=("$folder")
done
mapfile -t c_files < <(find "${folders[@]}" -regextype egrep -regex '.*\.(c|h|cpp|cu|cuh)')
mapfile -t typed_python_files < <(find "${folders[@]}" -name '*.py' -not -path 'tests/*')

ruff() {
    scripts/python.sh lint -m ruff "$@" "${folders[@]}"
}

# Imports are resolved in the tests' environment, where NumPy and the others have their types.
mypy() {
    local python
    python=$(scripts/python.sh test -c 'import sys; print(sys.executable)') &&
        scripts/python.sh lint -m mypy --python-executable "$python" "${typed_python_files[@]}"
}

# A folder of its own, without nvcc's commands. The GPU kernels are read as their host build.
tidy() {
    local build=build-lint
    cmake -S . -B $build -DPENSTOCK_TESTS=ON -DPENSTOCK_GPU=none >/dev/null &&
        sed -n 's/^ *"file": "\(.*\)",\?$/\1/p' $build/compile_commands.json | sort -u |
        xargs -d '\n' -n 1 -P "${JOBS:-$(nproc)}" clang-tidy --quiet -p $build 2>&1 |
            sed '/^[0-9]* warnings\? generated\.$/d'
}

failed=()
check() {
    echo "-- $1"
    "${@:2}" || failed+=("$1")
}

if [[ $1 == format ]]; then
    clang-format -i "${c_files[@]}"
    ruff check --select I --fix
    ruff format
    exit
fi

check clang-format clang-format --dry-run --Werror "${c_files[@]}"
check 'ruff format' ruff format --check
check 'ruff check' ruff check
check layers scripts/python.sh lint scripts/check_layers.py .
check docs scripts/python.sh lint scripts/check_docs.py .
check mypy mypy
check clang-tidy tidy
if ((${#failed[@]})); then
    printf 'Failed: %s\n' "${failed[@]}" >&2
    exit 1
fi
