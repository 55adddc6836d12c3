//! The blocks of the library's reference.
