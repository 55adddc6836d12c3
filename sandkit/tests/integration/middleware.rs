//! Middleware on real backends.
