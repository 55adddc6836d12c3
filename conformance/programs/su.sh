# A new user gets its groups through su, and is kept out of root's files.
groupadd team
useradd --create-home --groups team,mail ann
su ann -c 'id -Gn; touch ~/own; cat /etc/shadow 2>/dev/null || echo refused'
stat -c %U /home/ann/own
