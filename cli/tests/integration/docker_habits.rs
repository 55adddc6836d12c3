//! What users of Docker's command line expect: names, id prefixes, variables, `exec -d`, `rm --all` and `df`.
