# The image's file capabilities are there, and root can set more.
getcap /usr/bin/ping
cp /bin/true server
setcap cap_net_bind_service=ep server
getcap server
./server
