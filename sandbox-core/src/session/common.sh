# shellcheck shell=sh disable=SC1091,SC2154,SC3028
# Sourced ahead of each line of a session: loads the state kept in the folder $__sandkit, and saves it again on exit.
# It follows posix.sh, bash.sh or emulated.sh, which define the functions that differ between shells.
#
# A fork costs about half as much as starting the shell, so a call has only the one that collects the state.

__sandkit_save() {
  __sandkit_status=$?
  if [ -z "${__sandkit_text-}" ] && [ -f "$__sandkit/state" ]; then
    # A subshell resets some options, so they are read here.
    set -- "$-" "${SHELLOPTS-}"
    set +aeux
    # Built first and written at once, so that a kill is unlikely to leave half a state.
    __sandkit_text=$(
      __sandkit_dump "$@"
      command printf 'umask '
      command umask
    )
    __sandkit_is_saved || command printf '%s\n' "$__sandkit_text" >|"$__sandkit/state"
  fi
  return "$__sandkit_status"
}

__sandkit_options=
trap '{ __sandkit_save; } 2>/dev/null' EXIT
if [ -s "$__sandkit/state" ]; then
  # The saved options replace this later.
  set +u
  # The state first calls `__sandkit_unset_exported`, because a variable that the session has unset must not come back
  # from the sandbox's own environment.
  . "$__sandkit/state"
  __sandkit_previous=${OLDPWD-}
  if ! command cd -- "${PWD:-.}" 2>/dev/null; then
    __sandkit_previous=$PWD
    command cd . || exit
    echo "sandkit: the line was not run: $__sandkit_previous is gone, so the session is back in $PWD" >&2
    exit 1
  fi
  OLDPWD=$__sandkit_previous
fi
