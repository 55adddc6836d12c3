# shellcheck shell=sh disable=SC1091,SC2154,SC2262,SC2263
# The part of a session's prologue for every shell but bash. common.sh follows it.

# Takes the operand of a line of `export -p`.
__sandkit_unset_variable() {
  case ${1%%=*} in
    '' | [0-9]* | *[!A-Za-z0-9_]*) ;;
    *) unset "${1%%=*}" ;;
  esac
}

# Without a fork, the only way to read `export -p` is to source it, under an alias that turns each `export` into an unset.
# `1<>` opens the file without truncating it, because ext4 flushes a truncated file. `return` ends the new content.
__sandkit_unset_exported() {
  if [ -z "${__sandkit_call-}" ] && { export -p && echo return; } 2>/dev/null 1<>"$__sandkit/exported"; then
    alias export=__sandkit_unset_variable
    . "$__sandkit/exported"
    unalias export
  else
    # Another call may be using the file. Or the disk is full, and the line that frees it must still run.
    alias export=__sandkit_unset_variable
    eval "$(\export -p)"
    unalias export
  fi
}

# Takes the value that `$-` had at the end of the line.
__sandkit_dump() {
  unset __sandkit_options __sandkit_call __sandkit_loaded __sandkit_status __sandkit_flag
  command echo __sandkit_unset_exported
  set
  export -p
  command echo "__sandkit_options='"
  set +o
  for __sandkit_flag in a e m u v x; do
    case $1 in *$__sandkit_flag*) command echo "set -$__sandkit_flag" ;; esac
  done
  command echo "'"
}

# These shells read a byte at a time, so comparing would cost more than writing.
__sandkit_is_saved() { return 1; }
