//! The gRPC messages that sandkit exchanges with Modal. The crate is internal to sandkit: any release may change it.
//!
//! Only the messages and fields that sandkit uses are declared, under Modal's own names. A member of a `oneof` is
//! declared as an optional field, which is the same on the wire. The test `modal_client` compares every declaration
//! with the descriptors in Modal's Python package.
//!
//! | Module | Holds |
//! |---|---|
//! | [`account`] | Tokens, environments and apps |
//! | [`images`] | Building, naming and deleting images |
//! | [`sandboxes`] | Creating, finding and ending sandboxes |
//! | [`network`] | A sandbox's outbound policy |
//! | [`router`] | Commands and snapshots, on the *command router* of the worker that runs a sandbox |
//! | [`status`] | The details that an error may carry |

#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "Modal's .proto files define each name")]

/// A request, which belongs to exactly one RPC.
pub trait Rpc: prost::Message + Default + 'static {
    /// The RPC's HTTP/2 path.
    const PATH: &'static str;
    /// The reply, or each message of a streamed reply.
    type Response: prost::Message + Default + 'static;
}

/// Declares the RPCs of one service.
macro_rules! rpcs {
    ($service:literal: $($name:ident($request:ty) -> $response:ty;)+) => {
        $(impl crate::Rpc for $request {
            const PATH: &'static str = concat!("/", $service, "/", stringify!($name));
            type Response = $response;
        })+
    };
}

/// Gives messages that hold a token or a user's data a `Debug` that shows no field.
macro_rules! opaque_debug {
    ($($message:ident),+) => {
        $(impl std::fmt::Debug for $message {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($message)).finish_non_exhaustive()
            }
        })+
    };
}

pub mod account;
pub mod images;
pub mod network;
pub mod router;
pub mod sandboxes;
pub mod status;
