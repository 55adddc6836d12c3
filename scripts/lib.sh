# shellcheck shell=bash
# Shared by the scripts: installs what is missing, saying what first. Messages go to stderr.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/sandkit-dev
export root cache
export PATH=$PATH:$HOME/.cargo/bin

say() { printf '%s\n' "$*" >&2; }

die() {
  say "$*"
  exit 125
}

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

update_package_lists() {
  as_root apt-get update -qq >&2 </dev/null || say "Some package lists did not update; trying with the rest."
}

install_packages() {
  command -v apt-get >/dev/null || die "Install what Debian calls: $*"
  say "Installing with apt-get: $*"
  update_package_lists
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@" >&2 </dev/null
}

# Takes PROGRAM_OR_FILE=DEBIAN_PACKAGE pairs.
need() {
  local pair missing=()
  for pair in "$@"; do
    [ -e "${pair%=*}" ] || command -v "${pair%=*}" >/dev/null || missing+=("${pair#*=}")
  done
  [ ${#missing[@]} = 0 ] || install_packages "${missing[@]}"
}

need_to_build() {
  need cc=gcc /usr/include/stdio.h=libc6-dev
  command -v cargo >/dev/null && return
  need curl=curl /etc/ssl/certs/ca-certificates.crt=ca-certificates
  say "Installing Rust with rustup, into ~/.cargo and ~/.rustup"
  curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path >&2
}

need_to_run() {
  # The image `host` shows /usr, so a Python elsewhere on PATH does not count.
  need bwrap=bubblewrap /usr/bin/python3=python3
}
