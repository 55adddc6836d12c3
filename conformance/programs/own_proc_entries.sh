# A process changes its own name and OOM score through /proc.
printf renamed >/proc/$$/comm
cat /proc/$$/comm
echo 1000 >/proc/$$/oom_score_adj
cat /proc/$$/oom_score_adj
# gVisor has no such line. Under Docker it is all zeros.
grep 'SigIgn:.*[1-9]' /proc/self/status || true
