#!/usr/bin/env bash
# Run the kernel tests on another kind of machine under emulation, and check that it gives the same
# bits as this one. Needs micromamba, and Debian's qemu-user-static or wine64.
#
#     tests/emulate.sh arm|windows VENV [PYTEST ARGUMENTS]
set -euo pipefail
machine=$1 venv=$(realpath "$2")
shift 2
cd "$(dirname "$0")/.."
home=$venv/$machine

case $machine in
arm)
    platform=(--platform linux-aarch64 sysroot_linux-aarch64=2.28 libstdcxx libgomp)
    wheels=(--platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64
        --platform manylinux2014_aarch64)
    python=(qemu-aarch64-static -cpu neoverse-n1 "$home/python/bin/python3.11")
    export QEMU_LD_PREFIX=$home/python/aarch64-conda-linux-gnu/sysroot
    ;;
windows)
    platform=(--platform win-64)
    wheels=(--platform win_amd64)
    python=(wine "$home/python/python.exe")
    export WINEPREFIX=$home/wine WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;mscoree=;mshtml="
    ;;
*) echo "the machine is arm or windows, not $machine" >&2 && exit 2 ;;
esac

if [[ ! -e $home/ready ]]; then
    micromamba create -q -y -p "$home/python" -c conda-forge "${platform[@]}" python=3.11
    # pip goes by this machine's markers, so it would leave out colorama.
    "$venv/bin/pip" install -q --upgrade --target "$home/packages" --python-version 3.11 \
        --only-binary :all: --no-compile "${wheels[@]}" . colorama hypothesis openpyxl pytest tzdata
    rm -r "$home/packages/fastlr"
    [[ $machine != windows ]] || wine winecfg -v win10
    touch "$home/ready"
fi

"$venv/bin/python" -m tests.digests >"$home/native.txt"
export PYTHONPATH=$home/packages NUMBA_CACHE_DIR=$home/kernels
unset PYTHONDONTWRITEBYTECODE
emulated() { "${python[@]}" "$@" </dev/null 2> >(cat >&2) | cat; } # Wine's streams must be pipes
emulated -m tests.digests | diff --strip-trailing-cr "$home/native.txt" -
echo "$machine gives the same bits"
emulated -m pytest -q tests/kernels "$@"
