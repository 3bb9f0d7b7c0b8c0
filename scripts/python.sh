#!/bin/sh
# Runs Python in one of the project's environments, which it first brings up to date.
#
#   python.sh test ARGUMENT...      the oracles and pytest, from tests/requirements.txt
#   python.sh clients ARGUMENT...   those, and the programs in tests/client-requirements.txt
#   python.sh lint ARGUMENT...      ruff and mypy, from scripts/lint-requirements.txt
#
# The environments lie outside the checkout, so that every clone shares them. PYTHON names the
# interpreter to create them with.
set -eu

root=$(dirname "$0")/..
name=$1
case $name in
test) requirements=$root/tests/requirements.txt size='5 GB' ;;
clients) requirements=$root/tests/client-requirements.txt size='600 MB' ;;
lint) requirements=$root/scripts/lint-requirements.txt size='100 MB' ;;
*) echo "python.sh: no environment named $name" >&2 && exit 2 ;;
esac
environment=${XDG_CACHE_HOME:-$HOME/.cache}/penstock/$name-env
python=$environment/bin/python
# Written last, so that an interrupted installation is taken up again.
installed=$environment/installed-requirements.txt
shift

is_current() {
    [ -x "$python" ] && cmp -s "$requirements" "$installed"
}

# An environment that also sees the test environment's packages, so that torch is installed once.
create_on_top_of_test() {
    print_packages='import sysconfig; print(sysconfig.get_path("purelib"))'
    "$0" test -m venv --clear --without-pip "$environment"
    "$0" test -c "$print_packages" >"$("$python" -c "$print_packages")/test-env.pth"
}

install() {
    echo "Installing the Python packages in ${requirements#"$root"/} (about $size) into $environment"
    if [ "$name" = clients ]; then
        create_on_top_of_test
    elif ! "$python" -m pip --version >/dev/null 2>&1; then
        if ! "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "They need Python 3.11 or later. Name one, as in: make test PYTHON=python3.11"
            exit 1
        fi
        "${PYTHON:-python3}" -m venv --clear "$environment"
    fi
    "$python" -m pip install --disable-pip-version-check --no-cache-dir -r "$requirements"
    cp "$requirements" "$installed"
}

[ "$name" != clients ] || "$0" test -c ''
if ! is_current; then
    mkdir -p "$(dirname "$environment")"
    (
        flock 9
        is_current || install
    ) 9>"$environment.lock" >&2
fi
exec "$python" "$@"
