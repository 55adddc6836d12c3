# Tools agree on how many processors there are.
listed=$(lscpu --parse=cpu --online | grep -vc '^#')
test "$listed" = "$(getconf _NPROCESSORS_ONLN)"
test "$(nproc)" -le "$listed"
echo agreed
