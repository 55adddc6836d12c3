# shellcheck shell=bash
# Shared by the scripts: installs what is missing, saying what first. Messages go to stderr.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/sandkit-dev
# The exit code of scripts/microvm-lab when the emulated host ends before its command does.
LAB_DIED=99
export root cache LAB_DIED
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
  as_root env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -qq -y --no-install-recommends "$@" \
    >&2 </dev/null
}

# Takes PROGRAM_OR_FILE=DEBIAN_PACKAGE pairs.
need() {
  local pair missing=()
  for pair in "$@"; do
    [ -e "${pair%=*}" ] || command -v "${pair%=*}" >/dev/null || missing+=("${pair#*=}")
  done
  [ ${#missing[@]} = 0 ] || install_packages "${missing[@]}"
}

# NAME PACKAGE…: unpacks Debian packages into the cache, where installing them would replace one or start a service.
unpack() {
  local folder=$cache/$1 package
  shift
  say "Unpacking $* into $folder"
  rm -rf "$folder" "$folder.partial"
  mkdir -p "$folder.partial"
  (cd "$folder.partial" && apt-get download -qq -o APT::Sandbox::User=root "$@") >&2
  for package in "$folder.partial"/*.deb; do
    dpkg-deb -x "$package" "$folder.partial"
    rm "$package"
  done
  mv "$folder.partial" "$folder"
}

# The ordinary busybox is linked dynamically, and will not do.
need_static_busybox() {
  if [ ! -x /bin/busybox ] || ldd /bin/busybox >/dev/null 2>&1; then install_packages busybox-static; fi
}

need_to_build() {
  need cc=gcc /usr/include/stdio.h=libc6-dev
  command -v cargo >/dev/null && return
  need curl=curl /etc/ssl/certs/ca-certificates.crt=ca-certificates
  say "Installing Rust with rustup, into ~/.cargo and ~/.rustup"
  curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path >&2
}

# PROGRAM VERSION: builds a cargo subcommand into the cache, unless one is on PATH. An unoptimised build takes least time.
need_cargo_tool() {
  export PATH=$PATH:$cache/$1-$2/bin
  command -v "$1" >/dev/null && return
  say "Installing $1 $2 into $cache"
  CARGO_PROFILE_DEV_DEBUG=false CARGO_INCREMENTAL=0 cargo install --quiet --debug --locked --root "$cache/$1-$2" "$1@$2" \
    --config 'profile.dev.package."*".opt-level=0' >&2
}

# FOLDER PACKAGE…: makes a Python virtual environment with those packages, once.
python_with() {
  [ ! -e "$1/ready" ] || return 0
  python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
  say "Installing ${*:2} into $1"
  python3 -m venv --clear "$1" >&2
  "$1/bin/pip" install --quiet "${@:2}" >&2 || die "Cannot install ${*:2}."
  touch "$1/ready"
}

# Prints the folder of a Python that has Inspect, Harbor and mypy. Harbor needs Python 3.12, which Debian 12 lacks.
harness_python() {
  local folder=$cache/harness-python-1
  local wheels=(harbor==0.26.0 inspect-ai==0.3.298 maturin==1.17.3 mypy==2.5.0 pytest types-PyYAML)
  if [ ! -e "$folder/ready" ]; then
    command -v micromamba >/dev/null || die "The Python package's checks need micromamba, to install Python 3.12."
    say "Installing Python 3.12 and ${wheels[*]} into $folder"
    rm -rf "$folder"
    micromamba create --quiet --yes --prefix "$folder" --channel conda-forge python=3.12 pip >&2 &&
      "$folder/bin/pip" install --quiet uv >&2 &&
      "$folder/bin/uv" pip install --quiet --compile-bytecode --python "$folder/bin/python" "${wheels[@]}" >&2 &&
      touch "$folder/ready"
  fi
  [ -e "$folder/ready" ] || die "Cannot install ${wheels[*]}."
  echo "$folder"
}

need_to_run() {
  # The image `host` shows /usr, so a Python elsewhere on PATH does not count.
  need bwrap=bubblewrap /usr/bin/python3=python3
}

# TAR OPTION…: writes a Debian 12 root file system to the file TAR. The options are mmdebstrap's.
bootstrap_debian() {
  need mmdebstrap=mmdebstrap /usr/share/keyrings/debian-archive-keyring.gpg=debian-archive-keyring newuidmap=uidmap
  mmdebstrap --quiet --variant=apt --format=tar "${@:2}" bookworm - >"$1.partial" </dev/null
  mv "$1.partial" "$1"
}

# SUITE…: prints the path of an apt configuration that has only those Debian suites, and prefers the first.
# The machine's own configuration is left alone.
apt_config_for() {
  local folder=$cache/apt-$1 mirror suite
  need /usr/share/keyrings/debian-archive-keyring.gpg=debian-archive-keyring
  mkdir -p "$folder"/{lists/partial,cache/archives/partial,no-sources}
  # shellcheck disable=SC2016 # apt expands it.
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
  for suite in "$@"; do
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] ${mirror:-http://deb.debian.org/debian} $suite main"
  done >"$folder/sources.list"
  printf '%s "%s";\n' Dir::Etc::SourceList "$folder/sources.list" Dir::Etc::SourceParts "$folder/no-sources" \
    Dir::State::Lists "$folder/lists" Dir::Cache "$folder/cache" APT::Default-Release "$1" APT::Sandbox::User root \
    >"$folder/apt.conf"
  APT_CONFIG=$folder/apt.conf apt-get update -qq -o Acquire::Languages=none >&2 || true
  echo "$folder/apt.conf"
}
