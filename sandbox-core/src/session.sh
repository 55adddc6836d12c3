# shellcheck shell=sh disable=SC1091,SC2154,SC3044
# Sourced ahead of each line of a session: loads the state kept in the folder $__sandkit, and saves
# it again on exit.

# Prints the names of the exported variables. A line of a multi-line value may be mistaken for a name. Unsetting such a
# name is harmless, because loading the state sets every variable of the session again.
__sandkit_exported_names() {
  export -p | while IFS='=' read -r __sandkit_name _; do
    case ${__sandkit_name##* } in
      '' | [0-9]* | *[!A-Za-z0-9_]* | SHELLOPTS | BASHOPTS) ;;
      *) command echo "${__sandkit_name##* }" ;;
    esac
  done
}

__sandkit_dump_bash() {
  shopt -p | while IFS= read -r __sandkit_name; do
    case $__sandkit_name in
      *login_shell | *restricted_shell) ;;
      *) command echo "$__sandkit_name" ;;
    esac
  done
  compgen -v | while IFS= read -r __sandkit_name; do
    case $__sandkit_name in
      BASH_ENV) declare -p BASH_ENV ;;
      __sandkit* | BASH | BASH_* | BASHOPTS | BASHPID | COMP_* | DIRSTACK | EPOCH* | EUID | FUNCNAME | GROUPS) ;;
      HISTCMD | LINENO | PIPESTATUS | PPID | RANDOM | SECONDS | SHELLOPTS | SRANDOM | UID | _) ;;
      *) declare -p "$__sandkit_name" ;;
    esac
  done
  compgen -A function | while IFS= read -r __sandkit_name; do
    case $__sandkit_name in
      __sandkit*) ;;
      *) declare -f "$__sandkit_name" ;;
    esac
  done
}

__sandkit_dump() {
  if [ -n "${BASH_VERSION-}" ]; then
    __sandkit_dump_bash
    # The virtual backend lists every function here, and loading such a line would print it.
    declare -Fx | while IFS= read -r __sandkit_name; do
      case $__sandkit_name in
        'declare -f '*) ;;
        *) command echo "$__sandkit_name" ;;
      esac
    done
    alias -p
  else
    set
    export -p
  fi
  command echo "umask $(command umask)"
}

__sandkit_save() {
  __sandkit_status=$?
  if [ -z "${__sandkit_text-}" ] && [ -f "$__sandkit/state" ]; then
    set +o >|"$__sandkit/options"
    set +aeux
    # Built first and written at once, so that a kill is unlikely to leave half a state.
    __sandkit_text=$(__sandkit_dump)
    command printf '%s\n' "$__sandkit_text" >|"$__sandkit/state"
  fi
  return "$__sandkit_status"
}

if [ -n "${BASH_VERSION-}" ]; then shopt -s expand_aliases; fi
trap '{ __sandkit_save; } 2>/dev/null' EXIT
if [ -s "$__sandkit/state" ]; then
  # A variable that the session has unset must not come back from the sandbox's own environment.
  # shellcheck disable=SC2046
  unset $(__sandkit_exported_names)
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
