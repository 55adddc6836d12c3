//! The reference's tables, compared with the code.
