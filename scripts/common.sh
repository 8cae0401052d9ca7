# Shared by the scripts: moves to the project's root and defines helpers.
# shellcheck shell=bash
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Installs those of the named Debian packages that are missing.
install_packages() {
  local package missing=() as_root=()
  if ! command -v apt-get >/dev/null; then
    echo "No apt-get here. Assuming that the equivalents of these packages are installed: $*" >&2
    return
  fi
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  echo "Installing ${missing[*]}" >&2
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
}

install_build_packages() {
  local packages
  mapfile -t packages <scripts/packages.txt
  install_packages "${packages[@]}" "$@"
}

# usage: configure PRESET [CMAKE ARGUMENTS]
configure() {
  local launcher=()
  if command -v ccache >/dev/null; then launcher=(-DCMAKE_CXX_COMPILER_LAUNCHER=ccache); fi
  cmake --log-level=WARNING --preset "$@" "${launcher[@]}" >/dev/null
}

# usage: build PRESET [TARGETS]
build() {
  configure "$1"
  cmake --build --preset "$1" --parallel "$(nproc)" --target "${2:-all}" "${@:3}"
}
