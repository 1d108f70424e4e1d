//! What becomes of samples once they are taken: recordings, symbols and reports.
//!
//! A [`recording::Writer`] appends samples to a file or a socket. [`Profile`] sums a whole
//! recording up, and [`Live`] follows one as it is written. Nothing here knows of KVM or perf events.

mod catalog;
mod export;
mod live;
mod profile;
pub mod recording;
mod state;
pub mod symbols;
mod text;

pub use export::{Format, UnknownFormat, Viewer};
pub use live::{Hot, Live};
pub use profile::{Filter, NoMatch, Profile, Selection, View};
pub use recording::Error;
pub use state::{Layer, State, UnknownState};
pub use text::{inert, is_suspect};
