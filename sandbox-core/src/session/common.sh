# shellcheck shell=sh disable=SC1091,SC2154,SC3028
# Sourced ahead of each line of a session: loads the state kept in the folder $__sandkit, and saves it again on exit.
# It follows posix.sh, bash.sh or emulated.sh, which define the functions that differ between shells.
#
# A fork costs about half as much as starting the shell, so a call has only the one that collects the state. A call that
# may overlap another has an id in $__sandkit_call, and takes more forks to be safe.

# Prints the state. Takes `$-` and `$SHELLOPTS`, which the caller reads because a subshell resets some options.
__sandkit_collect() {
  set +aeux
  __sandkit_dump "$@"
  command printf 'umask '
  command umask
}

# Remembers the state before the line, so that a line which changes nothing does not undo another call's changes.
__sandkit_note_loaded() {
  set -- "$-" "${SHELLOPTS-}"
  set +aeux
  __sandkit_loaded=$(__sandkit_collect "$@")
  # `-a` is last, so that it exports no variable of this loop.
  for __sandkit_flag in e u x a; do
    case $1 in *$__sandkit_flag*) set "-$__sandkit_flag" ;; esac
  done
}

# Replaces the state by a rename, so that another call reads the old state or the new, and never a part of one.
__sandkit_replace() (
  command umask 077
  command printf '%s\n' "$__sandkit_text" >|"$__sandkit/state.$__sandkit_call" || exit
  set -- "$__sandkit/state.$__sandkit_call" "$__sandkit/state"
  # The line may have changed PATH.
  if [ -x /bin/mv ]; then /bin/mv -f "$@"; else command mv -f "$@"; fi
)

__sandkit_save() {
  __sandkit_status=$?
  if [ -z "${__sandkit_text-}" ] && [ -f "$__sandkit/state" ]; then
    set -- "$-" "${SHELLOPTS-}"
    set +aeux
    # Built first and written at once, so that a kill is unlikely to leave half a state.
    __sandkit_text=$(__sandkit_collect "$@")
    if [ -z "${__sandkit_call-}" ]; then
      __sandkit_is_saved || command printf '%s\n' "$__sandkit_text" >|"$__sandkit/state"
    elif [ "$__sandkit_text" != "${__sandkit_loaded-}" ]; then
      # Without `mv`, or on a full disk, writing in place is the only way to keep the state.
      __sandkit_replace || command printf '%s\n' "$__sandkit_text" >|"$__sandkit/state"
    fi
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
