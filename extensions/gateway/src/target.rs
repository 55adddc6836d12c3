//! Works out which sandbox and port a request is addressed to.

use axum::http::{HeaderMap, header::HOST};
use sandkit_e2b_protocol::{ENVD_PORT, header};

use crate::keys;

/// Stands for a port header that is not a number. Dialling port 0 is refused as invalid input.
const INVALID_PORT: u16 = 0;

/// The sandbox and the port that a request names. A request to the control plane names none.
#[derive(Debug, PartialEq)]
pub(crate) struct Target {
    pub(crate) sandbox_id: String,
    pub(crate) port: u16,
}

impl Target {
    /// Reads the host name `PORT-ID.DOMAIN`, or else the headers that E2B's SDK sends.
    pub(crate) fn of(headers: &HeaderMap) -> Option<Self> {
        Self::from_host_name(headers).or_else(|| Self::from_sdk_headers(headers))
    }

    fn from_host_name(headers: &HeaderMap) -> Option<Self> {
        let (first_label, _domain) = header_text(headers, HOST.as_str())?.split_once('.')?;
        let (port, id) = first_label.split_once('-')?;
        if !keys::is_id(id) {
            return None;
        }
        Some(Self {
            sandbox_id: id.to_owned(),
            port: port.parse().ok()?,
        })
    }

    fn from_sdk_headers(headers: &HeaderMap) -> Option<Self> {
        let sandbox_id = header_text(headers, header::SANDBOX_ID)?.to_owned();
        let port = match header_text(headers, header::SANDBOX_PORT) {
            Some(port) => port.parse().unwrap_or(INVALID_PORT),
            None => ENVD_PORT,
        };
        Some(Self { sandbox_id, port })
    }
}

fn header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}
