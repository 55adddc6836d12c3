//! Fuzzes the proxy's reading of an HTTP request's head. What it sends on must mean what it read.

#![no_main]

use sandkit_egress::http::request::RequestHead;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok(request) = RequestHead::parse(input) else { return };
    let sent = request.to_bytes();
    assert_eq!(RequestHead::parse(&sent), Ok(request));
    // Servers disagree on a CR or an LF that stands alone.
    let text = String::from_utf8_lossy(&sent);
    assert!(!text.replace("\r\n", "").contains(['\r', '\n', '\0']));
    assert_eq!(text.find("\r\n\r\n"), Some(text.len() - 4));
});
