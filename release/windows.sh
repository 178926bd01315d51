#!/usr/bin/env bash
# Runs the class zip on Windows CPython under Wine: Pole_cart.py, the viewer with real key events, and the self-test.
# The system locale is Chinese, and the lab's path contains Chinese characters and a space.
#
#   bash release/windows.sh WORK_DIRECTORY [PYTHON_VERSION [PYTEST_OPTION...]]
#
# The default PYTHON_VERSION, 3, selects conda-forge's newest Windows build. If that is 3.14, backport.py adapts the
# extracted copy of the lab, and the output says so.
# Requires root on Debian 12 (to install wine, xvfb, xdotool and MinGW), micromamba, and about 4 GB of disk space.
set -euo pipefail
script_directory=$(dirname "$(realpath "$0")")
source "$script_directory/class_zip.sh"
work_directory=$(realpath -m "${1:?WORK_DIRECTORY is required.}")
python_version=${2:-3}
shift $(($# < 2 ? $# : 2))
install_debian_packages wine wine wine64
install_debian_packages Xvfb xvfb
install_debian_packages xdotool xdotool
install_debian_packages x86_64-w64-mingw32-gcc gcc-mingw-w64-x86-64-win32

# Wine derives the system language from the locale's name, and ignores the locale's data.
mkdir -p "$work_directory/locales"
ln -sfn /usr/lib/locale/C.utf8 "$work_directory/locales/zh_CN.UTF-8"
export WINEPREFIX=$work_directory/prefix-$python_version WINEDEBUG=-all WINEPATH='C:\Python;C:\Python\Library\bin'
# Disable the Mono, Gecko and debugger dialogs. Prefer the native ucrtbase: Wine's lacks functions that NumPy calls.
export WINEDLLOVERRIDES='mscoree=;mshtml=;winedbg.exe=;ucrtbase=n,b'
export KMP_AFFINITY=disabled # otherwise torch's OpenMP calls a NUMA function that Wine 8 does not implement
export PIP_COMPILE=0         # compiling every installed module to bytecode takes minutes under Wine
[ -z "${PIP_CERT:-}" ] || export PIP_CERT=Z:$PIP_CERT
unset PIP_FIND_LINKS
python_prefix=$WINEPREFIX/drive_c/Python

# run_in_wine COMMAND...: the output goes through a pipe, because Python fails to start if stdout is a regular file.
run_in_wine() { LOCPATH=$work_directory/locales LC_ALL=zh_CN.UTF-8 wine "$@" </dev/null 2>&1 | cat; }

exec {display_descriptor}< <(exec Xvfb -displayfd 1 -nolisten tcp -screen 0 1024x768x24 2>/dev/null)
trap "wineserver -k || true; kill $!" EXIT
read -r -u "$display_descriptor" display_number
export DISPLAY=:$display_number

if [ ! -e "$python_prefix/Lib/sitecustomize.py" ]; then
  run_in_wine wineboot --init >/dev/null
  run_in_wine winecfg -v win10 >/dev/null
  rm -rf "$python_prefix" # an interrupted installation
  CONDA_OVERRIDE_WIN=10 micromamba create --yes --channel conda-forge --platform win-64 \
    --root-prefix "$work_directory/mamba" --prefix "$python_prefix" "python=$python_version"
  rm -rf "$python_prefix/lib" "$python_prefix/bin" # micromamba's Linux layout; `lib` would shadow `Lib`
  rm -f "$python_prefix/DLLs/_wmi.pyd"             # an optional module that crashes Wine 8
fi
cp "$script_directory/wine_sitecustomize.py" "$python_prefix/Lib/sitecustomize.py"
x86_64-w64-mingw32-gcc -shared -o "$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll" \
  "$script_directory/wine_bcryptprimitives.c" -lbcrypt

desktop_directory=$WINEPREFIX/drive_c/$'\xe6\xa1\x8c\xe9\x9d\xa2 1' # "Desktop 1" in Chinese
unpack_class_zip "$desktop_directory"
cd "$desktop_directory/class5"

if [ -e "$python_prefix/python314.dll" ]; then
  python3 "$script_directory/backport.py" .
  export PYTHONUTF8=1                          # the default from 3.15
  export PYTEST_ADDOPTS='-k "not lazy_import"' # these tests pass the `lazy` keyword to exec()
  echo "NOTE: this Windows Python is 3.14, so the checks run on a backported copy of the lab, with PYTHONUTF8=1."
  echo "NOTE: tests with lazy_import in their names are deselected."
fi

check_first_run "$work_directory/first-run.txt" run_in_wine python

# Hold the Right key in the viewer until the pole falls, then quit with Escape.
run_in_wine python -m polelab play >"$work_directory/play.txt" &
viewer_pid=$!
window_id=$(timeout 180 xdotool search --sync --onlyvisible --name polelab | head -n 1)
sleep 2
xdotool windowfocus "$window_id" sleep 1 keydown Right sleep 8 keyup Right key Escape
wait "$viewer_pid"
cat "$work_directory/play.txt"
assert_file_contains "$work_directory/play.txt" "you  agent"

run_in_wine python -m polelab selftest "$@"
