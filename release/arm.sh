#!/usr/bin/env bash
# Runs the class zip on aarch64 Linux CPython 3.15 under qemu, with Numba targeting Apple's M1: first Pole_cart.py,
# then the tests that compare the compiled code with SB3 and Gymnasium. This does not test macOS.
#
#   bash release/arm.sh WORK_DIRECTORY [PYTEST_ARGUMENT...]
#
# Any PYTEST_ARGUMENT replaces the default list of test files.
# Requires root on Debian 12 (to install qemu-user-static), micromamba, and about 7 GB of disk space.
set -euo pipefail
source "$(dirname "$(realpath "$0")")/class_zip.sh"
work_directory=$(realpath -m "${1:?WORK_DIRECTORY is required.}")
shift
[ $# -gt 0 ] || set -- tests/fastdqn/test_parity.py tests/plant/test_{physics,reward}.py
install_debian_packages qemu-aarch64-static qemu-user-static

python_version=3.15
python_prefix=$work_directory/python-$python_version
sysroot=$python_prefix/aarch64-conda-linux-gnu/sysroot
package_directory=$work_directory/packages-$python_version
requirements_file=$work_directory/class5/requirements.txt
unpack_class_zip "$work_directory"

if [ ! -e "$python_prefix/bin/python" ]; then
  # The sysroot package supplies glibc and the dynamic loader.
  CONDA_OVERRIDE_GLIBC=2.34 micromamba create --yes --channel conda-forge --platform linux-aarch64 \
    --root-prefix "$work_directory/mamba" --prefix "$python_prefix" \
    "python=$python_version" sysroot_linux-aarch64=2.34 libstdcxx libgomp
fi

# The host's pip is much faster than an emulated one. The copy of requirements.txt marks a complete installation.
if ! cmp --silent "$requirements_file" "$package_directory/requirements.txt"; then
  rm -rf "$package_directory"
  python3 -m pip install --quiet --no-compile --no-warn-conflicts --only-binary=:all: \
    --python-version "$python_version" --platform=manylinux{2014,_2_{17..34}}_aarch64 \
    --target "$package_directory" --requirement "$requirements_file"
  cp "$requirements_file" "$package_directory"
fi

# qemu 7 passes the host's x86 /proc/cpuinfo through, on which `import torch` segfaults. A file in the sysroot takes
# precedence, so describe each processor there as a Neoverse N1.
mkdir -p "$sysroot/proc"
for ((cpu_index = 0; cpu_index < $(nproc --all); cpu_index++)); do
  printf '%s\t: %s\n' processor "$cpu_index" Features "fp asimd" "CPU implementer" 0x41 "CPU architecture" 8 \
    "CPU variant" 0x3 "CPU part" 0xd0c "CPU revision" 1
  echo
done >"$sysroot/proc/cpuinfo"

# The option -0 makes this wrapper sys.executable, so that Python subprocesses are emulated too.
python=$work_directory/python
cat >"$python" <<END
#!/bin/sh
export PYTHONHOME="$python_prefix" PYTHONPATH="$package_directory\${PYTHONPATH:+:\$PYTHONPATH}"
export NUMBA_CPU_NAME=apple-m1 NUMBA_CPU_FEATURES=
exec qemu-aarch64-static -cpu max,sve=off,pauth-impdef=on -L "$sysroot" \\
  -0 "$python" "$python_prefix/bin/python" "\$@"
END
chmod +x "$python"

cd "$work_directory/class5"
"$python" -c 'import platform; assert platform.machine() == "aarch64", platform.machine()'
check_first_run "$work_directory/first-run.txt" "$python"
"$python" -m polelab selftest "$@"
