//! Connections into and out of a sandbox.

use std::net::SocketAddr;
use std::os::fd::{IntoRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use sandkit::{Error, ErrorKind, PortStream, Result};
use sandkit_support::lock;

use crate::call::Call;
use crate::runtime::Local;
use crate::values::{Raised, convert, name_of};

#[pyclass(frozen, module = "sandkit._native")]
pub(crate) struct Preview {
    /// `None` once the preview is closed.
    handle: Local<Mutex<Option<Arc<sandkit::Preview>>>>,
    #[pyo3(get)]
    url: String,
    #[pyo3(get)]
    address: (String, u16),
}

#[pyclass(frozen, module = "sandkit._native")]
pub(crate) struct Forward(Local<Mutex<Option<sandkit::Forward>>>);

/// A socket that Python takes over.
pub(crate) struct Socket(OwnedFd);

convert! { |value, py|
    Preview => value.into_bound_py_any(py),
    Forward => value.into_bound_py_any(py),
    Socket => value.0.into_raw_fd().into_bound_py_any(py),
}

pub(crate) fn parse_address(text: &str) -> Result<SocketAddr> {
    text.parse().map_err(|_| {
        Error::new(
            ErrorKind::InvalidInput,
            format!("{text:?} is not an address with a port"),
        )
        .with_fix("write one such as 127.0.0.1:8000")
    })
}

/// Relays `connection` through a socket, with which all of Python's network code works.
pub(crate) fn as_socket(mut connection: PortStream) -> Result<Socket> {
    let make_pair = || {
        let (python_end, own_end) = UnixStream::pair()?;
        own_end.set_nonblocking(true)?;
        Ok((python_end, tokio::net::UnixStream::from_std(own_end)?))
    };
    let (python_end, mut own_end) = make_pair().map_err(|cause| Error::io("cannot make a socket", cause))?;
    tokio::spawn(async move { tokio::io::copy_bidirectional(&mut own_end, &mut connection).await });
    Ok(Socket(python_end.into()))
}

/// `None` once the value is closed, and in a forked child, which has nothing of its own to close.
fn take<T>(handle: &Local<Mutex<Option<T>>>) -> Option<T> {
    lock(handle.get().ok()?).take()
}

impl Preview {
    pub(crate) fn new(preview: sandkit::Preview) -> Result<Self> {
        Ok(Self {
            url: preview.url(),
            address: (preview.address().ip().to_string(), preview.address().port()),
            handle: Local::new(Mutex::new(Some(Arc::new(preview))))?,
        })
    }
}

#[pymethods]
impl Preview {
    fn state(&self) -> Result<Call, Raised> {
        let preview = lock(self.handle.get()?).clone();
        let preview = preview.ok_or_else(|| Error::new(ErrorKind::InvalidInput, "the preview is closed"))?;
        Ok(Call::start(async move { preview.state().await.map(name_of) })?)
    }

    fn close(&self) -> Result<Call, Raised> {
        let preview = take(&self.handle);
        Ok(Call::start_cleanup(async move {
            // A call of `state` may still have the preview, and then drops it.
            if let Some(preview) = preview.and_then(Arc::into_inner) {
                preview.close().await;
            }
            Ok(())
        })?)
    }
}

impl Forward {
    pub(crate) fn new(forward: sandkit::Forward) -> Result<Self> {
        Local::new(Mutex::new(Some(forward))).map(Self)
    }
}

#[pymethods]
impl Forward {
    fn close(&self) -> Result<Call, Raised> {
        let forward = take(&self.0);
        Ok(Call::start_cleanup(async move {
            drop(forward);
            Ok(())
        })?)
    }
}
