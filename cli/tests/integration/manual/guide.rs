//! The blocks of the tutorial and of the pages for the usual jobs.
