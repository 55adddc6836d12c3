//! Serde, `check`, lines, typed settings and ignore rules.
