//! The blocks of the command line's reference.
