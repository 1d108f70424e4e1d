//! The bytes of a recording.
//!
//! Payloads are in postcard's encoding: fields in order, integers as LEB128. Sources, objects,
//! texts, frames and stacks are each numbered from 0 as they appear. A later writer may add kinds of
//! record, and fields at the end of a payload; anything else needs a new version.

use serde::{Deserialize, Serialize};

use super::{Object, Source, Switches};
use crate::State;

pub(super) const MAGIC: &[u8; 8] = b"TALLYREC";
pub(super) const VERSION: u32 = 1;
/// Ends every record. Without it, half a record followed by zeros would pass for a whole one.
pub(super) const SEAL: u8 = b'\n';
/// In bytes. With [`DEEPEST_STACK`], it keeps every payload within its 16-bit size.
pub(crate) const LONGEST_TEXT: usize = 4096;
pub(super) const DEEPEST_STACK: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Frame {
    pub(crate) object: u32,
    pub(crate) address: u64,
    pub(crate) name: Option<u32>,
}

/// All of a sample but its time: what a profile counts.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Site {
    pub(crate) source: u32,
    pub(crate) vcpu: Option<u16>,
    pub(crate) state: State,
    pub(crate) pid: u32,
    pub(crate) tid: u32,
    pub(crate) comm: u32,
    pub(crate) exit: Option<u32>,
    pub(crate) stack: u32,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Lost<'a> {
    pub(crate) source: u32,
    pub(crate) count: u64,
    pub(crate) why: &'a str,
}

#[derive(Serialize)]
#[serde(untagged)]
pub(crate) enum Record<'a> {
    Source(Source),
    Object(Object),
    Text(&'a str),
    Frame(Frame),
    Stack(Vec<u32>),
    Sample(u64, Site),
    Lost(Lost<'a>),
    Note(&'a str),
    End,
    /// With the source and the vCPU.
    Switches(u32, u16, Switches),
}

impl<'a> Record<'a> {
    fn kind(&self) -> u16 {
        match self {
            Self::Source(_) => 1,
            Self::Object(_) => 2,
            Self::Text(_) => 3,
            Self::Frame(_) => 4,
            Self::Stack(_) => 5,
            Self::Sample(..) => 6,
            Self::Lost(_) => 7,
            Self::Note(_) => 8,
            Self::End => 9,
            Self::Switches(..) => 10,
        }
    }

    /// Returns `None` for a kind that we do not know.
    pub(super) fn decode(kind: u16, payload: &'a [u8]) -> postcard::Result<Option<Self>> {
        Ok(Some(match kind {
            1 => Self::Source(postcard::from_bytes(payload)?),
            2 => Self::Object(postcard::from_bytes(payload)?),
            3 => Self::Text(postcard::from_bytes(payload)?),
            4 => Self::Frame(postcard::from_bytes(payload)?),
            5 => Self::Stack(postcard::from_bytes(payload)?),
            6 => postcard::from_bytes(payload).map(|(time, site)| Self::Sample(time, site))?,
            7 => Self::Lost(postcard::from_bytes(payload)?),
            8 => Self::Note(postcard::from_bytes(payload)?),
            9 => Self::End,
            10 => postcard::from_bytes(payload)
                .map(|(source, vcpu, totals)| Self::Switches(source, vcpu, totals))?,
            _ => return Ok(None),
        }))
    }

    pub(super) fn append_to(&self, out: &mut Vec<u8>) {
        out.extend(self.kind().to_le_bytes());
        out.extend([0; 2]);
        let start = out.len();
        let size = (postcard::to_io(self, &mut *out).ok())
            .and_then(|out| u16::try_from(out.len() - start).ok())
            .expect("the writer clips texts and stacks to fit");
        out[start - 2..start].copy_from_slice(&size.to_le_bytes());
        out.push(SEAL);
    }
}

pub(super) fn header() -> Vec<u8> {
    [MAGIC.as_slice(), &VERSION.to_le_bytes()].concat()
}
