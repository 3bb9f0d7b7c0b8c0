#!/bin/sh
# Finds the Debian and Ubuntu packages that are missing for a job.
#
#   packages.sh require GROUP...   names the command that installs them, and fails
#   packages.sh install GROUP...   the same without root; as root, says so and installs them
set -eu

# Where it can, a probe asks for the thing and not the package, so that a CMake or a libcurl from
# elsewhere will do.
packages='
build     build-essential       has_compilers
build     cmake                 command -v cmake
build     pkg-config            command -v pkg-config
build     libcurl4-openssl-dev  pkg-config --exists libcurl
build     libssl-dev            pkg-config --exists libcrypto
build     libjson-c-dev         pkg-config --exists json-c
build     libpcre2-dev          pkg-config --exists libpcre2-8
build     libutf8proc-dev       pkg-config --exists libutf8proc
build     libedit-dev           pkg-config --exists libedit
build     libevent-dev          pkg-config --exists libevent_openssl
download  ca-certificates       has_package ca-certificates
test      libcmocka-dev         pkg-config --exists cmocka
test      python3-venv          has_venv
test      openmpi-bin           has_package openmpi-bin
test      mpich                 has_package mpich
test      iproute2              has_package iproute2
test      git                   command -v git
test      groff-base            command -v groff
test      zsh                   command -v zsh
test      fish                  command -v fish
package   dpkg-dev              has_package dpkg-dev
package   file                  command -v file
browser   chromium              command -v chromium
lint      python3-venv          has_venv
lint      clang-format          command -v clang-format
lint      clang-tidy            command -v clang-tidy
fuzz      clang                 command -v clang
fuzz      libclang-rt-dev       has_libfuzzer
arm       gcc-aarch64-linux-gnu command -v aarch64-linux-gnu-gcc
arm       libc6-dev-arm64-cross has_package libc6-dev-arm64-cross
arm       qemu-user             command -v qemu-aarch64
hip       clang-22              has_package clang-22
hip       clang-tools-22        has_package clang-tools-22
hip       lld-22                has_package lld-22
hip       llvm-22               has_package llvm-22
hip       python3-venv          has_venv
hip       libamdhip64-dev       has_package libamdhip64-dev
'

has_compilers() {
    command -v make && command -v cc && command -v c++
}

has_libfuzzer() {
    find "$(clang -print-resource-dir)" -name 'libclang_rt.fuzzer*' | grep .
}

has_venv() {
    "${PYTHON:-python3}" -c 'import ensurepip, venv'
}

# Other distributions can't be asked, and get the benefit of the doubt.
has_package() {
    ! command -v dpkg-query || dpkg-query -W -f '${Status}' "$1" | grep -q 'ok installed'
}

action=$1
shift
missing=$(echo "$packages" | while read -r group package probe; do
    case " $* " in
    *" $group "*) $probe >/dev/null 2>&1 </dev/null || echo "$package" ;;
    esac
done | sort -u | xargs)
[ -n "$missing" ] || exit 0

if ! command -v apt-get >/dev/null; then
    echo "Install your distribution's equivalents of these Debian packages: $missing" >&2
    exit 1
fi
sudo='sudo '
[ "$(id -u)" != 0 ] || sudo=''
if [ "$action" != install ] || [ -n "$sudo" ]; then
    echo "Some packages are missing. Run this, then try again:" >&2
    echo "    ${sudo}apt-get update && ${sudo}apt-get install -y $missing" >&2
    exit 1
fi

echo "Installing missing packages with apt-get: $missing" >&2
export DEBIAN_FRONTEND=noninteractive
# One broken source fails the update. If it is one that matters, the installation says so.
apt-get -q update || true
# shellcheck disable=SC2086 # one word for each package
apt-get -q -y -o DPkg::Lock::Timeout=300 --no-install-recommends install $missing
