//! The proxy through which a sandbox reaches the outside. It runs on the host, and trusts nothing
//! that it is sent. Internal: any release may change it.

mod authority;
mod http;
mod link;
mod policy;
mod proxy;
mod route;
mod secrets;
mod target;
mod tunnel;
mod visit;

pub use authority::Authority;
pub use policy::Policy;
pub use proxy::{Place, Proxy, Surroundings};
pub use route::has_upstream;
pub use target::{HOST_ALIAS, Target};
use tokio::io::{AsyncRead, AsyncWrite};

/// A connection, from the sandbox or to a server.
pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

use sandkit_support::lock;
