# Four processes write to one SQLite database in WAL mode.
sqlite3 db 'pragma journal_mode = wal; create table numbers (n)'
for _ in 1 2 3 4; do
  seq -f 'insert into numbers values (%g);' 25 | sqlite3 -cmd '.timeout 60000' db &
done
wait
sqlite3 db 'pragma integrity_check; select count(*), sum(n) from numbers'
