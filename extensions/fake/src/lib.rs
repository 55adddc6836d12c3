//! A scripted fake backend for unit tests.
