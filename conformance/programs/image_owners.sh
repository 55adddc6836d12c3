# The image's files keep their owners, groups and special bits.
stat -c '%n %U %G %a' /etc/shadow /usr/bin/passwd /usr/bin/crontab /var/lib/postgresql /var/mail /home/user /tmp
ls -l /usr/bin/sh 2>&1 | wc -l
