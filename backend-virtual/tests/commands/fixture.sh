# The files that every command of the comparison starts with, in an empty folder.
mkdir -p src/util docs empty
printf 'apple\nbanana\ncherry\napple\nBanana\n' >a.txt
printf 'apple\nblueberry\ncherry\ndate\n' >b.txt
printf '10\n9\n100\n-3\n2.5\n9\n' >n.txt
printf 'name,age,city\nann,31,Oslo\nbob,4,Rome\ncy,31,Lima\n' >p.csv
printf '2024-01-02 INFO start id=1\n2024-01-02 ERROR disk full\n\n2024-01-03 WARN  slow\tid=22\n2024-01-03 ERROR timeout\n' >app.log
printf 'one two\nthree' >nonl
printf 'caf\xe9,1\n\xff\xfe,2\ncaf\xe9,1\n' >latin
printf 'caf\xc3\xa9 na\xc3\xafve\n\xe6\x97\xa5\xe6\x9c\xac x\n' >utf
printf 'b,1\r\na,2\r\n' >crlf
printf 'a\0b\x01\x80\nc\n' >bin
: >zero
printf 'import os\n\ndef main():\n    # TODO: fix\n    return 1\n' >src/main.py
printf 'def helper(x):\n    return x  # TODO\n' >src/util/h.py
printf '# Title\n' >'docs/read me.md'
printf 'KEY=value\n' >.env
printf '#!/bin/bash\necho "ran $1"\n' >run.sh
chmod 755 run.sh
ln -s a.txt link
