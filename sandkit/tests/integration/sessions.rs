//! Named sessions, and their streams.
