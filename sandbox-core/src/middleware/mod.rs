//! Middleware: one closure that sees each command and file call.
