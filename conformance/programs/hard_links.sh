# Two names of one file share its size and content.
echo 1 >first
ln first second
echo 2 >>second
echo 3 >>first
cat first
stat -c '%s %h' first second
