# shellcheck shell=bash
# What the full tier of scripts/test needs beyond bubblewrap. Downloads are cached outside the checkout.
# shellcheck disable=SC2154 # The caller sets $root, $cache and $scratch.

# Prints the path of a bubblewrap older than 0.11, which has no overlay flags.
old_bubblewrap() {
  local program=$cache/bubblewrap/usr/bin/bwrap oldest
  if [ ! -x "$program" ]; then
    update_package_lists
    oldest=$(apt-cache madison bubblewrap 2>/dev/null | cut -d'|' -f2 | tr -d ' ' | sort -V | head -n 1) || true
    if [ -n "$oldest" ] && dpkg --compare-versions "$oldest" lt 0.11; then
      unpack bubblewrap "bubblewrap=$oldest"
    else
      say "No old bubblewrap is on offer: the installed one stands in for it, with its overlay flags refused."
      program=$scratch/old-bwrap
      # shellcheck disable=SC2016
      printf '#!/bin/sh\ncase "$*" in --version) echo bubblewrap 0.9.0; exit;; *--overlay*) exit 1;; esac\nexec %s "$@"\n' \
        "$(command -v bwrap)" >"$program"
      chmod +x "$program"
    fi
  fi
  echo "$program"
}

# SUITE: prints the path of the runsc in that release of Debian. The program is linked statically.
debian_runsc() {
  if [ ! -x "$cache/runsc-$1/usr/bin/runsc" ]; then
    APT_CONFIG=$(apt_config_for "$1") unpack "runsc-$1" runsc
  fi
  echo "$cache/runsc-$1/usr/bin/runsc"
}

registry() {
  local program=$cache/docker-registry/usr/bin/docker-registry
  if [ ! -x "$program" ]; then
    update_package_lists
    unpack docker-registry docker-registry
  fi
  echo "$program"
}

# Prints the folder that has a Python for each version of E2B's own SDK.
e2b_sdks() {
  python_with "$cache/e2b-sdks-2/2.45.1" e2b==2.45.1 pytest
  python_with "$cache/e2b-sdks-2/2.68.0" e2b==2.68.0 e2b-code-interpreter==2.11.15 pytest
  echo "$cache/e2b-sdks-2"
}

# Prints the folder of a Python that has Daytona's and Vercel's own clients.
vendor_clients() {
  python_with "$cache/vendor-clients-1" daytona==2.17.0 vercel==0.12.1 vercel-sandbox==0.10.0
  echo "$cache/vendor-clients-1"
}

# Prints the folder of a Python that has Modal's own client.
modal_client() {
  python_with "$cache/modal-1.7.1" modal==1.7.1
  echo "$cache/modal-1.7.1"
}

# Prints the folder of a Python that has MCP's official client.
mcp_client() {
  python_with "$cache/mcp-2.4.1" mcp==2.4.1
  echo "$cache/mcp-2.4.1"
}

# Prints a folder that serves as a Python index with one package.
python_index() {
  if [ ! -d "$cache/index/bottle" ]; then
    "$(mcp_client)/bin/pip" download --quiet --no-deps --dest "$cache/index/partial" bottle==0.13.4 >&2
    mv "$cache/index/partial" "$cache/index/bottle"
  fi
  echo "$cache/index"
}

# Uses the engine that answers, or else starts one of its own that leaves the network alone.
need_engine() {
  need docker=docker.io
  docker info >/dev/null 2>&1 && return
  # An engine with no bridge deletes the one that it finds.
  if grep -q docker0 /proc/net/dev; then die "Docker is set up but does not answer: start it, or join its group."; fi
  need dockerd=docker.io
  say "No Docker engine answers: starting a private one in $scratch"
  export DOCKER_HOST=unix://$scratch/docker.sock
  echo '{}' >"$scratch/daemon.json"
  as_root dockerd --config-file "$scratch/daemon.json" --host "$DOCKER_HOST" --group "$(id -gn)" \
    --data-root "$scratch/docker" --exec-root "$scratch/run" --pidfile "$scratch/docker.pid" \
    --bridge none --iptables=false --ip-forward=false >"$scratch/docker.log" 2>&1 &
  for _ in $(seq 60); do
    docker info >/dev/null 2>&1 && return
    sleep 1
  done
  die "The engine did not start: $(tail -n 5 "$scratch/docker.log")"
}

stop_private_engine() {
  [ -e "$scratch/docker.pid" ] || return 0
  as_root kill "$(cat "$scratch/docker.pid")"
  wait
  as_root rm -rf --one-file-system "$scratch/docker" "$scratch/run"
}

# Installs what is missing, and exports the variables through which the tests find it.
prepare_full_tier() {
  need /sbin/debugfs=e2fsprogs /usr/bin/curl=curl git=git ip=iproute2 openssl=openssl script=bsdutils ps=procps \
    skopeo=skopeo newuidmap=uidmap xz=xz-utils
  need_static_busybox
  need_engine
  SANDKIT_TEST_IMAGE=$("$root/scripts/test-image")
  SANDKIT_TEST_PROGRAMS_IMAGE=$("$root/scripts/programs-image")
  SANDKIT_TEST_RUNSC=${SANDKIT_TEST_RUNSC:-$(debian_runsc trixie)}
  SANDKIT_TEST_OLD_RUNSC=$(debian_runsc bookworm)
  PATH=$(dirname "$SANDKIT_TEST_RUNSC"):$PATH
  SANDKIT_TEST_OLD_BWRAP=$(old_bubblewrap)
  SANDKIT_TEST_REGISTRY=$(registry)
  SANDKIT_TEST_E2B_SDKS=$(e2b_sdks)
  SANDKIT_TEST_CLIENTS=$(vendor_clients)
  SANDKIT_TEST_MODAL=$(modal_client)
  SANDKIT_TEST_MCP=$(mcp_client)
  SANDKIT_TEST_INDEX=$(python_index)
  if command -v micromamba >/dev/null; then
    SANDKIT_TEST_PYTHON=$(harness_python)
    export SANDKIT_TEST_PYTHON
  fi
  export SANDKIT_TEST_IMAGE SANDKIT_TEST_OLD_BWRAP SANDKIT_TEST_REGISTRY SANDKIT_TEST_E2B_SDKS SANDKIT_TEST_CLIENTS
  export SANDKIT_TEST_MCP SANDKIT_TEST_INDEX SANDKIT_TEST_PROGRAMS_IMAGE SANDKIT_TEST_RUNSC SANDKIT_TEST_OLD_RUNSC
  export SANDKIT_TEST_MODAL
}
