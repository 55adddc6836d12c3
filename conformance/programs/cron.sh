# cron runs a user's job as that user.
echo '@reboot id -un >/tmp/ran' | crontab -u user -
cron
wait_for test -s /tmp/ran
cat /tmp/ran
