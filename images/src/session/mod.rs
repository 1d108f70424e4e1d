//! Running one command in a guest as if it were local.
//!
//! The host's [`Session`] talks to the guest's [init](crate::init) over one virtio-console port:
//!
//! ```text
//! guest                            host
//!   Hello                    ->
//!                            <-    Plan
//!   Started                  ->
//!   stdout, stderr, Pong    <->    stdin, Signal, Resize, Ping, Connect, Exec
//!   Finished                 ->
//!   the rest of the output   ->
//! ```
//!
//! `Exec` opens a tunnel that carries another such session, for a further command.

pub(crate) mod frame;
mod host;
pub(crate) mod link;
mod plan;
mod setup;
mod stdio;
pub(crate) mod terminal;
pub(crate) mod tunnel;

pub use host::{Error, Handle, Outcome, Session};
pub(crate) use plan::raw_path;
pub use plan::{Plan, Symlink, User};
pub use setup::{Network, Setup};
pub use tunnel::splice;

/// The version of the messages. It matters when [`Handle::open_session`] joins two programs.
pub const VERSION: u32 = 1;

/// The name of the virtio-console port that carries the session.
pub const PORT_NAME: &str = "tallyvm.session";
