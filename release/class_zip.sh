# Functions shared by the other shell scripts in this directory. `python3` must be 3.15 or newer.
unset PYTHONDONTWRITEBYTECODE # otherwise every Python process would compile torch's modules again

# unpack_class_zip OUTPUT_DIRECTORY: build class5.zip from HEAD, and extract it to OUTPUT_DIRECTORY/class5.
unpack_class_zip() {
  local output_directory=$1 repository_root source_directory
  repository_root=$(git -C "$(dirname "${BASH_SOURCE[0]}")" rev-parse --show-toplevel)
  source_directory=$(mktemp -d)
  git -C "$repository_root" archive HEAD | tar -x -C "$source_directory"
  (cd "$source_directory" && python3 -m polelab package >/dev/null)
  mkdir -p "$output_directory/class5"
  # Keep the rl_env of a previous run, because installing the packages is slow.
  find "$output_directory/class5" -mindepth 1 -maxdepth 1 ! -name rl_env -exec rm -rf {} +
  python3 -m zipfile -e "$source_directory/class5.zip" "$output_directory"
  rm -rf "$source_directory"
}

# install_debian_packages PROGRAM PACKAGE...: install each PACKAGE, unless PROGRAM is on the PATH.
install_debian_packages() {
  command -v "$1" >/dev/null && return
  shift
  apt-get update -qq
  apt-get install -y -qq --no-install-recommends "$@"
}

# assert_file_contains FILE TEXT: fail with a message unless FILE contains TEXT.
assert_file_contains() {
  grep --text --quiet --fixed-strings -- "$2" "$1" && return
  echo "Expected \"$2\" in $1." >&2
  return 1
}

# check_first_run LOG_FILE PYTHON_COMMAND...: run Pole_cart.py in the current directory, and copy its output to
# LOG_FILE. Fail unless it trains on the compiled engine and solves the test.
check_first_run() {
  local log_file=$1
  shift
  "$@" --version
  "$@" Pole_cart.py | tee "$log_file"
  assert_file_contains "$log_file" "on the compiled engine"
  assert_file_contains "$log_file" "steps, solved"
}
