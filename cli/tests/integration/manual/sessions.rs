//! The blocks of the pages on sessions and middleware.
