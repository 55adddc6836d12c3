# tmux takes keys, and passes Ctrl-C on to the program in its pane.
tmux new-session -d 'bash --norc'
tmux send-keys 'sleep 600' Enter
wait_for pgrep -xf 'sleep 600'
tmux send-keys C-c
tmux send-keys 'echo $((6 * 7)) >answer' Enter
wait_for test -s answer
cat answer
tmux kill-server
