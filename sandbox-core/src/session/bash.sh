# shellcheck shell=bash disable=SC2086,SC2154
# The part of a session's prologue for bash. common.sh follows it.

# Lists the variables in `__sandkit_names`. Reading the output of `compgen -v` would take a fork.
__sandkit_list_variables() {
  __sandkit_names=(
    "${!A@}" "${!B@}" "${!C@}" "${!D@}" "${!E@}" "${!F@}" "${!G@}" "${!H@}" "${!I@}" "${!J@}" "${!K@}" "${!L@}" "${!M@}"
    "${!N@}" "${!O@}" "${!P@}" "${!Q@}" "${!R@}" "${!S@}" "${!T@}" "${!U@}" "${!V@}" "${!W@}" "${!X@}" "${!Y@}" "${!Z@}"
    "${!a@}" "${!b@}" "${!c@}" "${!d@}" "${!e@}" "${!f@}" "${!g@}" "${!h@}" "${!i@}" "${!j@}" "${!k@}" "${!l@}" "${!m@}"
    "${!n@}" "${!o@}" "${!p@}" "${!q@}" "${!r@}" "${!s@}" "${!t@}" "${!u@}" "${!v@}" "${!w@}" "${!x@}" "${!y@}" "${!z@}"
    "${!_@}"
  )
}

# `$1` lists the variables that the last call inherited. Listing them again needs a fork, so it is done only if a new
# name has appeared.
__sandkit_unset_exported() {
  # A profile may have changed IFS.
  local IFS=$' \n'
  __sandkit_inherited=$1
  shopt -s extglob
  if compgen -e -X "@(SHELLOPTS|BASHOPTS|${1// /|})" >/dev/null; then
    __sandkit_inherited=
    for __sandkit_name in $(compgen -e); do
      case $__sandkit_name in
        SHELLOPTS | BASHOPTS) ;;
        *) __sandkit_inherited+=" $__sandkit_name" ;;
      esac
    done
  fi
  # OLDPWD is exported before it has a value, and is then in no list.
  unset -v $__sandkit_inherited OLDPWD
}

# CURRENT WANTED OFF ON: turns one list of options, such as `$BASHOPTS`, into another, with the commands OFF and ON.
__sandkit_change_options() {
  [ "$1" != "$2" ] || return 0
  local __sandkit_name
  # `eval` splits the two lists into further arguments, whatever IFS is and even if it is read-only.
  eval "set -- \"\$@\" ${1//:/ } ${2//:/ }"
  for __sandkit_name in "${@:5}"; do
    case :$2: in *:$__sandkit_name:*) ;; *) eval "$3 $__sandkit_name" ;; esac
    case :$1: in *:$__sandkit_name:*) ;; *) eval "$4 $__sandkit_name" ;; esac
  done
}

# Prints the state as a script. `$2` is the value that `$SHELLOPTS` had at the end of the line. Runs in a subshell.
__sandkit_dump() {
  command echo "__sandkit_unset_exported '${__sandkit_inherited-}'"
  if [ -n "${BASHOPTS-}" ]; then
    command echo "__sandkit_change_options \"\$BASHOPTS\" '$BASHOPTS' 'shopt -u' 'shopt -s'"
  else
    shopt -p
  fi
  command echo "__sandkit_options='__sandkit_change_options \"\$SHELLOPTS\" \"$2\" \"set +o\" \"set -o\"'"
  __sandkit_list_variables
  # Functions load before variables, since POSIXLY_CORRECT would forbid some of their names.
  unset -f __sandkit_list_variables __sandkit_unset_exported __sandkit_change_options
  unset -f __sandkit_dump __sandkit_is_saved __sandkit_save
  unset -f __sandkit_collect __sandkit_note_loaded __sandkit_replace
  declare -f
  for __sandkit_name in "${__sandkit_names[@]}"; do
    case $__sandkit_name in
      BASH_ENV) declare -p BASH_ENV ;;
      BASH_* | __sandkit* | BASH | BASHOPTS | BASHPID | COMP_* | DIRSTACK | EPOCH* | EUID | FUNCNAME | GROUPS) ;;
      HISTCMD | LINENO | PIPESTATUS | PPID | RANDOM | SECONDS | SHELLOPTS | SRANDOM | UID | _) ;;
      *) declare -p "$__sandkit_name" ;;
    esac
  done
  alias -p
}

# Most lines change nothing, and reading the state is cheaper than replacing it.
__sandkit_is_saved() {
  # With no name, `read` ignores IFS, which may be read-only. The state has its REPLY already.
  command read -rd '' <"$__sandkit/state"
  [ "${REPLY-}" = "$__sandkit_text"$'\n' ]
}

shopt -s expand_aliases
