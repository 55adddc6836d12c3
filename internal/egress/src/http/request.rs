//! The head of an HTTP request from the sandbox.
//!
//! Whatever a server could accept is accepted, except where servers disagree on a request's end. A workload could use
//! such a request to make a server take the next head, with a secret in it, for a body.

use hyper::http::uri::Authority;

use super::body::Framing;
use crate::target::{HTTPS_PORT, Target};

/// One header, as the workload spelt it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) name: String,
    pub(crate) value: Vec<u8>,
}

impl Header {
    pub(crate) fn new(name: &str, value: impl Into<Vec<u8>>) -> Self {
        Self {
            name: name.to_owned(),
            value: value.into(),
        }
    }
}

/// A request's line and headers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RequestHead {
    pub(super) method: String,
    /// The URL or path. Programs send characters here that no standard allows.
    pub(super) target: Vec<u8>,
    version: String,
    pub(super) headers: Vec<Header>,
    pub(super) body: Framing,
}

/// The parts of an absolute URL.
pub(super) struct Url<'a> {
    pub(super) scheme: &'a [u8],
    pub(super) authority: &'a [u8],
    /// The path and the query, which may be empty.
    pub(super) rest: &'a [u8],
}

impl RequestHead {
    /// Parses a head with its final empty line.
    ///
    /// # Errors
    ///
    /// What is wrong with the head.
    pub fn parse(head: &[u8]) -> Result<Self, &'static str> {
        let line_end = head
            .iter()
            .position(|byte| *byte == b'\n')
            .ok_or("it has no request line")?;
        let line = head[..line_end].strip_suffix(b"\r").unwrap_or(&head[..line_end]);
        let words: Vec<_> = line.split(|byte| *byte == b' ').collect();
        let [method, target, version @ (b"HTTP/1.0" | b"HTTP/1.1")] = words[..] else {
            return Err("its request line is not that of HTTP/1.0 or HTTP/1.1");
        };
        if hyper::Method::from_bytes(method).is_err() || target.is_empty() || target.iter().any(u8::is_ascii_control) {
            return Err("its method or its URL is malformed");
        }
        let mut request = Self {
            method: String::from_utf8_lossy(method).into_owned(),
            target: target.to_vec(),
            version: String::from_utf8_lossy(version).into_owned(),
            headers: parse_headers(&head[line_end + 1..]).ok_or("a header is malformed")?,
            body: Framing::Length(0),
        };
        request.body = request.framing().ok_or("the length of its body is ambiguous")?;
        Ok(request)
    }

    fn framing(&self) -> Option<Framing> {
        match (
            &self.values("transfer-encoding")[..],
            &self.values("content-length")[..],
        ) {
            ([], []) => Some(Framing::Length(0)),
            ([], lengths) => Framing::from_lengths(lengths),
            ([coding], []) if coding.eq_ignore_ascii_case(b"chunked") && self.version == "HTTP/1.1" => {
                Some(Framing::Chunked)
            }
            _ => None,
        }
    }

    /// The head as it goes to a server.
    pub fn to_bytes(&self) -> Vec<u8> {
        let line = [
            self.method.as_bytes(),
            b" ",
            &self.target,
            b" ",
            self.version.as_bytes(),
            b"\r\n",
        ];
        [line.concat(), encode_headers(&self.headers)].concat()
    }

    pub(super) fn values(&self, name: &str) -> Vec<&[u8]> {
        let named = self
            .headers
            .iter()
            .filter(|header| header.name.eq_ignore_ascii_case(name));
        named.map(|header| &header.value[..]).collect()
    }

    pub(super) fn remove(&mut self, name: &str) {
        self.headers.retain(|header| !header.name.eq_ignore_ascii_case(name));
    }

    pub(super) fn has_method(&self, method: &str) -> bool {
        self.method.eq_ignore_ascii_case(method)
    }

    /// `None` unless the target is an absolute URL.
    pub(super) fn url(&self) -> Option<Url<'_>> {
        let scheme_length = self.target.iter().position(|byte| !byte.is_ascii_alphanumeric())?;
        let (scheme, after_scheme) = self.target.split_at(scheme_length);
        let location = after_scheme.strip_prefix(b"://")?;
        let authority_length = location.iter().take_while(|byte| !b"/?#".contains(byte)).count();
        let (authority, rest) = location.split_at(authority_length);
        Some(Url {
            scheme,
            authority,
            rest,
        })
    }

    /// Replaces an absolute URL by `origin`, followed by the URL's path and query.
    pub(super) fn replace_origin(&mut self, origin: &str) {
        if let Some(url) = self.url() {
            let slash = if url.rest.starts_with(b"/") { "" } else { "/" };
            self.target = [origin.as_bytes(), slash.as_bytes(), url.rest].concat();
        }
    }

    /// Whether the request has exactly one `Host` header, and both that header and the URL name `target`.
    pub(super) fn names_only(&self, target: &Target) -> bool {
        // A front end could take what comes before an `@` for the host.
        let is_target = |authority: &[u8]| {
            !authority.contains(&b'@') && parse_authority(authority, HTTPS_PORT).as_ref() == Some(target)
        };
        let is_url_right = match self.url() {
            Some(url) => is_target(url.authority),
            None => self.target.starts_with(b"/") || self.target == b"*",
        };
        is_url_right && matches!(self.values("host")[..], [host] if is_target(host))
    }
}

pub(super) fn parse_authority(authority: &[u8], default_port: u16) -> Option<Target> {
    Target::from_uri_authority(&Authority::try_from(authority).ok()?, default_port)
}

/// Parses headers up to and with their final empty line, which must end `block`.
pub(super) fn parse_headers(block: &[u8]) -> Option<Vec<Header>> {
    let line_count = block.iter().filter(|byte| **byte == b'\n').count();
    let mut slots = vec![httparse::EMPTY_HEADER; line_count];
    match httparse::parse_headers(block, &mut slots) {
        Ok(httparse::Status::Complete((length, headers))) if length == block.len() => Some(
            headers
                .iter()
                .map(|header| Header::new(header.name, header.value))
                .collect(),
        ),
        _ => None,
    }
}

/// The headers and the empty line after them.
pub(super) fn encode_headers(headers: &[Header]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for Header { name, value } in headers {
        bytes.extend([name.as_bytes(), b": ", value, b"\r\n"].concat());
    }
    bytes.extend(b"\r\n");
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_with_a_secret_must_name_its_target_once_and_no_other() {
        let target = Target::new("a.test", HTTPS_PORT).unwrap();
        for (url, hosts, expected) in [
            ("/", &["a.test"][..], true),
            ("/?to=https://b.test/", &["a.test"], true),
            ("https://a.test/", &["A.test:443"], true),
            ("/", &[], false),
            ("/", &["a.test", "a.test"], false),
            ("/", &["b.test"], false),
            ("/", &["b.test@a.test"], false),
            ("https://b.test/", &["a.test"], false),
            ("x+y://b.test/", &["a.test"], false),
            ("@b.test/", &["a.test"], false),
        ] {
            let headers: String = hosts.iter().map(|host| format!("Host: {host}\r\n")).collect();
            let request = RequestHead::parse(format!("GET {url} HTTP/1.1\r\n{headers}\r\n").as_bytes()).unwrap();
            assert_eq!(request.names_only(&target), expected, "{url} {hosts:?}");
        }
    }

    #[test]
    fn a_body_whose_end_servers_disagree_on_is_refused() {
        for rest in [
            "1.1\r\nContent-Length: 1\r\nContent-Length: 2",
            "1.1\r\nContent-Length: +1",
            "1.1\r\nContent-Length : 1",
            "1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked",
            "1.1\r\nTransfer-Encoding: identity, chunked",
            "1.1\r\nA: b\r\n Content-Length: 1",
            "1.0\r\nTransfer-Encoding: chunked",
        ] {
            assert!(
                RequestHead::parse(format!("POST / HTTP/{rest}\r\n\r\n").as_bytes()).is_err(),
                "{rest}"
            );
        }
    }
}
