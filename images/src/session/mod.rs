//! Running one command in a guest as if it were local.
//!
//! The host's [`Session`] talks to the guest's [init](crate::init) over one virtio-console port:
//!
//! ```text
//! guest                            host
//!   Hello                    ->
//!                            <-    Plan
//!   Started                  ->
//!   stdout, stderr, Pong    <->    stdin, Signal, Resize, Ping, Connect
//!   Finished                 ->
//!   the rest of the output   ->
//! ```

pub(crate) mod frame;
mod host;
pub(crate) mod link;
mod plan;
mod stdio;
pub(crate) mod terminal;
pub(crate) mod tunnel;

pub use host::{Error, Handle, Outcome, Session};
pub(crate) use plan::raw_path;
pub use plan::{Plan, Symlink, User};
pub use tunnel::splice;

/// The name of the virtio-console port that carries the session.
pub const PORT_NAME: &str = "tallyvm.session";
