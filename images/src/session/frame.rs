//! The session's wire format.
//!
//! A frame is three little-endian `u32`s (the body's size, a kind and a stream) and then the body.
//! A reader steps over kinds that it does not know.

use std::io::{self, Read};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::terminal::{Terminal, WindowSize};
use super::{Plan, Setup, raw_path};

pub(crate) const HEADER_SIZE: usize = 12;
/// Room for a plan with the most arguments and environment that execve(2) takes.
const MAX_BODY: u32 = 8 << 20;

const MESSAGE: u32 = 1;
const DATA: u32 = 2;
const END: u32 = 3;
const CREDIT: u32 = 4;
const CLOSE: u32 = 5;

/// Names a byte stream. Each direction has its own flow, and a tunnel uses both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct StreamId(pub(crate) u32);

impl StreamId {
    pub(crate) const STDIN: Self = Self(0);
    pub(crate) const STDOUT: Self = Self(1);
    pub(crate) const STDERR: Self = Self(2);
    /// What the guest writes to its terminal.
    pub(crate) const TERMINAL: Self = Self(3);
    pub(crate) const FIRST_TUNNEL: Self = Self(4);
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    Message(Message),
    Data(StreamId, Vec<u8>),
    /// The writer has no more to send.
    End(StreamId),
    /// The reader has made room for this many more bytes.
    Credit(StreamId, u32),
    /// The reader wants no more.
    Close(StreamId),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Message {
    // From the guest.
    Hello,
    Started,
    Finished(Finish),
    Pong,
    // From the host.
    Launch(Box<Launch>),
    Signal(i32),
    Resize(WindowSize),
    Ping,
    Connect {
        stream: StreamId,
        #[serde(with = "raw_path")]
        path: PathBuf,
    },
    Exec(StreamId),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Finish {
    Exited(u8),
    Signalled(u8),
    CannotRun { errno: i32 },
    SetupFailed(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Launch {
    pub(crate) plan: Plan,
    pub(crate) setup: Setup,
    pub(crate) wiring: Wiring,
    pub(crate) user_rdpmc: bool,
}

/// What the command's standard streams are joined to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Wiring {
    /// The command's controlling terminal, if it has one.
    pub(crate) terminal: Option<Terminal>,
    /// Whether stdin is that terminal rather than a pipe.
    pub(crate) terminal_stdin: bool,
    /// The streams that carry stdout and stderr. They share one to keep their order.
    pub(crate) stdout: StreamId,
    pub(crate) stderr: StreamId,
}

impl Wiring {
    /// Every stream that the guest writes, once.
    pub(crate) fn outputs(&self) -> Vec<StreamId> {
        let mut outputs = vec![self.stdout, self.stderr];
        outputs.extend(self.terminal.as_ref().map(|_| StreamId::TERMINAL));
        outputs.sort();
        outputs.dedup();
        outputs
    }
}

impl Frame {
    pub(crate) fn encode(&self) -> io::Result<Vec<u8>> {
        let (kind, StreamId(stream), body): (_, _, &[u8]) = match self {
            Self::Message(message) => (
                MESSAGE,
                StreamId(0),
                &postcard::to_stdvec(message).map_err(invalid)?,
            ),
            Self::Data(stream, bytes) => (DATA, *stream, bytes),
            Self::End(stream) => (END, *stream, &[]),
            Self::Credit(stream, bytes) => (CREDIT, *stream, &bytes.to_le_bytes()),
            Self::Close(stream) => (CLOSE, *stream, &[]),
        };
        let size = check_size(body.len().try_into().unwrap_or(u32::MAX))?;
        let header = [size, kind, stream].map(u32::to_le_bytes);
        Ok([header.as_flattened(), body].concat())
    }

    /// Reads the next frame of a known kind. A malformed one is `InvalidData`.
    pub(crate) fn read(from: &mut impl Read) -> io::Result<Self> {
        loop {
            let mut header = [[0; 4]; 3];
            from.read_exact(header.as_flattened_mut())?;
            let [size, kind, stream] = header.map(u32::from_le_bytes);
            let mut body = vec![0; check_size(size)? as usize];
            from.read_exact(&mut body)?;

            let stream = StreamId(stream);
            return Ok(match kind {
                MESSAGE => Self::Message(postcard::from_bytes(&body).map_err(invalid)?),
                DATA => Self::Data(stream, body),
                END => Self::End(stream),
                CREDIT => {
                    let bytes = body
                        .first_chunk()
                        .ok_or_else(|| invalid("a short credit"))?;
                    Self::Credit(stream, u32::from_le_bytes(*bytes))
                }
                CLOSE => Self::Close(stream),
                _ => continue,
            });
        }
    }
}

fn check_size(size: u32) -> io::Result<u32> {
    match size {
        ..=MAX_BODY => Ok(size),
        _ => Err(invalid(format!("a frame of {size} bytes is too large"))),
    }
}

pub(super) fn invalid(what: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.to_string())
}

#[cfg(test)]
mod tests {
    use std::ffi::OsString;
    use std::os::unix::ffi::OsStringExt;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn launch(words: Vec<Vec<u8>>) -> Message {
        let words: Vec<_> = words.into_iter().map(OsString::from_vec).collect();
        let plan = Plan {
            cwd: words.iter().collect(),
            env: words
                .iter()
                .map(|word| (word.clone(), word.clone()))
                .collect(),
            command: words,
            ..Plan::default()
        };
        let wiring = Wiring {
            terminal: None,
            terminal_stdin: false,
            stdout: StreamId::STDOUT,
            stderr: StreamId::STDERR,
        };
        Message::Launch(Box::new(Launch {
            plan,
            setup: Setup::current(),
            wiring,
            user_rdpmc: true,
        }))
    }

    fn frame() -> impl Strategy<Value = Frame> {
        let stream = || any::<u32>().prop_map(StreamId);
        let bytes = || vec(any::<u8>(), 0..64);
        prop_oneof![
            (stream(), bytes()).prop_map(|(stream, bytes)| Frame::Data(stream, bytes)),
            (stream(), any::<u32>()).prop_map(|(stream, bytes)| Frame::Credit(stream, bytes)),
            stream().prop_map(Frame::End),
            stream().prop_map(Frame::Close),
            vec(bytes(), 0..4).prop_map(|words| Frame::Message(launch(words))),
        ]
    }

    fn raw(size: usize, kind: u32, body: &[u8]) -> Vec<u8> {
        let header = [size as u32, kind, 0].map(u32::to_le_bytes);
        [header.as_flattened(), body].concat()
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn frames_survive_among_unknown_ones(frames in vec(frame(), 0..8)) {
            let encode = |frame: &Frame| [raw(3, 99, b"new"), frame.encode().unwrap()].concat();
            let bytes: Vec<u8> = frames.iter().flat_map(encode).collect();
            let mut rest = &bytes[..];
            for frame in frames {
                prop_assert_eq!(Frame::read(&mut rest).unwrap(), frame);
            }
            prop_assert!(rest.is_empty());
        }

        #[test]
        fn no_body_panics(kind in 0..7u32, first in 0..12u8, rest in vec(any::<u8>(), 0..64)) {
            let body = [&[first], &rest[..]].concat();
            let _ = Frame::read(&mut &raw(body.len(), kind, &body)[..]);
        }
    }

    #[test]
    fn an_oversized_frame_is_refused_unread() {
        let error = Frame::read(&mut &raw(MAX_BODY as usize + 1, DATA, &[])[..]).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }
}
