//! The blocks of the page on history.
