//! The proxy through which a sandbox reaches the outside. It runs on the host, and trusts nothing that it is sent.
//!
//! This crate is internal to sandkit: any release may change it.
//!
//! [`Proxy::carry`] takes each connection that the agent announces. A connection to the proxy's port brings an HTTP
//! proxy request, and one from the agent's link brings its target. The proxy checks the target against the sandbox's
//! [`Policy`], connects, and copies bytes. For a host that has a secret, the proxy terminates TLS with the sandbox's
//! own CA, and replaces the secret's placeholder in headers.
//!
//! An *upstream proxy* is one that the host itself must use, such as one that `HTTPS_PROXY` names.
//!
//! | Module | Job |
//! |---|---|
//! | `proxy` | The shared state, and the periodic check of open connections against the policy |
//! | `carrier`, `byte_stream` | Take connections from the agent's channel |
//! | `open_connections`, `observers` | Track open connections; report them to the audit log |
//! | `guest_connection`, `server_connection` | The sandbox's side and the server's side of a connection |
//! | `http`, `link`, `tunnel` | Serve HTTP requests; serve the link's; copy a tunnel's bytes or intercept its TLS |
//! | `target`, `policy`, `route` | Parse a target, decide on it, and connect to it |
//! | `members` | Connects to the other members of the sandbox's group |
//! | `secrets`, `ca` | Insert secrets' values; sign certificates for intercepted hosts |

#![forbid(unsafe_code)]

mod byte_stream;
mod ca;
mod carrier;
mod guest_connection;
pub mod http;
mod link;
mod members;
mod observers;
mod open_connections;
mod policy;
mod proxy;
mod route;
mod secrets;
mod server_connection;
mod target;
mod tunnel;

use tokio::io::{AsyncRead, AsyncWrite};

pub use ca::CertificateAuthority;
pub use members::MemberChannel;
pub use observers::Observer;
pub use policy::Policy;
pub use proxy::{Proxy, ProxyEnvironment};
pub use route::has_upstream_proxy;
pub use target::{HOST_ALIAS, Target};

/// A byte stream, from the sandbox or to a server.
pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}
