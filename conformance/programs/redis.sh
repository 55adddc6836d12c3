# Redis starts as its own user, and saves in a forked process.
service redis-server start >&2
wait_for redis-cli ping
redis-cli set answer 42
redis-cli bgsave
wait_for test -s /var/lib/redis/dump.rdb
stat -c %U /var/lib/redis/dump.rdb
