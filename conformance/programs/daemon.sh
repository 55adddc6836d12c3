# A daemon leaves its session, outlives its parent and is stopped by a signal.
start-stop-daemon --start --background --make-pidfile --pidfile /run/nap.pid --chuid nobody --startas /bin/sleep -- 600
wait_for pgrep -xf '/bin/sleep 600'
ps -o user= -p "$(cat /run/nap.pid)"
start-stop-daemon --stop --pidfile /run/nap.pid
perl -MPOSIX -e 'fork and wait and exit; print setsid() == $$ ? "leader\n" : "not the leader\n"'
