# Shared by the scripts in this folder, which all run from the checkout's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
root=$PWD

# need COMMAND PACKAGE: stop unless the command is installed.
need() {
    command -v "$1" >/dev/null || { echo "$1 is missing: install $2" >&2; exit 1; }
}

# new_environment NAME [PYTHON]: make and enter an empty virtual environment.
new_environment() {
    "${2:-${PYTHON:-python3}}" -m venv --clear "$root/build/environments/$1"
    source "$root/build/environments/$1/bin/activate"
    pip install --quiet "pip>=23.1"  # for -C
}

# install_checkout NAME [PIP OPTIONS]: build and install this checkout, with the tests' needs.
install_checkout() {
    rm -rf "$root/build/$1"
    pip install --quiet "$root[test]" -Cbuild-dir="$root/build/$1" "${@:2}"
}

# outside COMMAND: run away from the checkout, whose sources would shadow the installed package.
outside() {
    (cd "${TMPDIR:-/tmp}" && "$@")
}
