//! The blocks of the page on testing your own code.
