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
pub(crate) const DEEPEST_STACK: usize = 4096;
/// For one frame: its own function, and those inlined into it.
pub(crate) const MOST_POSITIONS: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Frame {
    pub(crate) object: u32,
    pub(crate) address: u64,
    pub(crate) name: Option<u32>,
}

/// Where in the source one of a frame's functions is.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Position {
    pub(crate) function: Option<u32>,
    pub(crate) file: Option<u32>,
    pub(crate) line: u32,
}

/// More about the next sample or wait. The decoder passes it on as a part of that.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Detail {
    pub(crate) thread: Option<u32>,
    pub(crate) is_host: bool,
    pub(crate) weight: u64,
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
    /// These two come from its [`Detail`].
    #[serde(skip)]
    pub(crate) thread: Option<u32>,
    #[serde(skip)]
    pub(crate) is_host: bool,
}

impl Site {
    /// Whether its process is the host's, as far as can be told without a [`Detail`].
    pub(super) fn seems_host(&self) -> bool {
        self.state == State::Host || self.state == State::Hypervisor && self.vcpu.is_none()
    }
}

/// A sample or a wait.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Timed {
    pub(crate) time: u64,
    pub(crate) site: Site,
    /// From its [`Detail`]: a wait's nanoseconds, or a sample's period if that adapts. Otherwise 0.
    #[serde(skip)]
    pub(crate) weight: u64,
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
    Sample(Timed),
    Lost(Lost<'a>),
    Note(&'a str),
    End,
    /// With the source and the vCPU.
    Switches(u32, u16, Switches),
    /// With the frame. The outermost position is first.
    Lines(u32, Vec<Position>),
    Detail(Detail),
    Wait(Timed),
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
            Self::Lines(..) => 11,
            Self::Detail(_) => 12,
            Self::Wait(_) => 13,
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
            6 => Self::Sample(postcard::from_bytes(payload)?),
            7 => Self::Lost(postcard::from_bytes(payload)?),
            8 => Self::Note(postcard::from_bytes(payload)?),
            9 => Self::End,
            10 => postcard::from_bytes(payload)
                .map(|(source, vcpu, totals)| Self::Switches(source, vcpu, totals))?,
            11 => postcard::from_bytes(payload).map(|(frame, all)| Self::Lines(frame, all))?,
            12 => Self::Detail(postcard::from_bytes(payload)?),
            13 => Self::Wait(postcard::from_bytes(payload)?),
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
