# flock excludes a second holder, and tail follows a file.
flock lock sh -c 'flock --nonblock lock true || echo held'
touch log
tail -f log >copy &
echo line >>log
wait_for grep line copy
kill $!
cat copy
