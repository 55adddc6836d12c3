# Debian's own script starts PostgreSQL, which knows its client by the socket's credentials.
service postgresql start >&2
wait_for pg_isready
su postgres -c 'cd / && psql --quiet --no-align --tuples-only' <<'SQL'
create table numbers as select generate_series(1, 10000) as n;
create index on numbers (n);
select current_user, sum(n) from numbers;
SQL
service postgresql stop >&2
