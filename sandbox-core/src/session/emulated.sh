# shellcheck shell=bash
# The part of a session's prologue for an emulated bash, such as the virtual backend's. common.sh follows it.
# A pipe costs no process there, and the built-ins lack options that bash.sh relies on.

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

__sandkit_unset_exported() {
  # shellcheck disable=SC2046
  unset $(__sandkit_exported_names)
}

# Takes the value that `$-` had at the end of the line.
__sandkit_dump() {
  command echo __sandkit_unset_exported
  command echo "__sandkit_options='"
  set +o
  for __sandkit_flag in a e u x; do
    case $1 in *$__sandkit_flag*) command echo "set -$__sandkit_flag" ;; esac
  done
  command echo "'"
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
  # The virtual backend lists every function here, and loading such a line would print it.
  declare -Fx | while IFS= read -r __sandkit_name; do
    case $__sandkit_name in
      'declare -f '*) ;;
      *) command echo "$__sandkit_name" ;;
    esac
  done
  alias -p
}

__sandkit_is_saved() { return 1; }

shopt -s expand_aliases
