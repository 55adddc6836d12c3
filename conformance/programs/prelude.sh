# Runs before each job. A job prints only what must be the same everywhere, and fails if any of its commands does.
set -euo pipefail
export LC_ALL=C.UTF-8 DEBIAN_FRONTEND=noninteractive

# COMMAND…: repeats the command until it succeeds. The job's timeout bounds the wait.
wait_for() {
  until "$@" >/dev/null 2>&1; do sleep 0.2; done
}
