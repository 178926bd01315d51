#!/usr/bin/env bash
# Runs the README's two commands from the class zip, on a Linux Python from conda-forge.
#
#   bash release/newest.sh WORK_DIRECTORY [PYTHON_VERSION [PYTEST_OPTION...]]
#
# PYTHON_VERSION must be 3.15 or newer. The default, 3, selects the newest release.
# Requires micromamba, and about 7 GB of disk space for the CUDA build of torch.
set -euo pipefail
source "$(dirname "$(realpath "$0")")/class_zip.sh"
work_directory=$(realpath -m "${1:?WORK_DIRECTORY is required.}")
python_version=${2:-3}
shift $(($# < 2 ? $# : 2))

python_prefix=$work_directory/python-$python_version
python=$python_prefix/bin/python
[ -e "$python" ] || micromamba create --yes --channel conda-forge --prefix "$python_prefix" "python=$python_version"

unpack_class_zip "$work_directory/lab-$python_version"
cd "$work_directory/lab-$python_version/class5"
check_first_run "$work_directory/first-run.txt" "$python"
"$python" -m polelab selftest "$@"
