//! A sampling event with its ring, and the fields of the records in it.

use std::io;

use vpmu_perf::{Ring, abi};

use crate::Error;

/// Makes an event write a timed sample every `period`, once it is enabled.
pub(crate) fn sample_every(attr: &mut abi::perf_event_attr, period: u64) {
    attr.__bindgen_anon_1.sample_period = period;
    attr.sample_type = (abi::PERF_SAMPLE_TID | abi::PERF_SAMPLE_TIME).into();
    attr.clockid = libc::CLOCK_MONOTONIC;
    attr.set_use_clockid(1);
    attr.set_disabled(1);
}

pub(crate) struct Probe {
    pub(crate) event: vpmu_perf::Event,
    ring: Ring,
}

/// What a ring holds.
pub(crate) enum Entry<'a> {
    Sample(Stamp, Fields<'a>),
    /// So many records did not fit.
    Lost(u64),
    Throttled,
    Other(abi::perf_event_header, &'a [u8]),
}

/// What every sample starts with.
#[derive(Clone, Copy)]
pub(crate) struct Stamp {
    pub(crate) misc: u16,
    pub(crate) pid: u32,
    pub(crate) tid: u32,
    pub(crate) time: u64,
}

impl Probe {
    /// Takes a ring of `pages`, or a smaller one where locked memory is short.
    pub(crate) fn new(event: vpmu_perf::Event, mut pages: usize) -> Result<Self, Error> {
        let smallest = pages.min(8);
        loop {
            match Ring::new(&event, pages) {
                Ok(ring) => return Ok(Self { event, ring }),
                Err(error) if error.kind() != io::ErrorKind::PermissionDenied => {
                    return Err(error.into());
                }
                Err(_) if pages == smallest => return Err(Error::LockedMemory),
                Err(_) => pages /= 2,
            }
        }
    }

    pub(crate) fn drain(&mut self, mut visit: impl FnMut(Entry)) {
        self.ring.drain(|header, body| {
            if let Some(entry) = Entry::parse(header, body) {
                visit(entry);
            }
        });
    }
}

impl<'a> Entry<'a> {
    fn parse(header: abi::perf_event_header, body: &'a [u8]) -> Option<Self> {
        let mut fields = Fields(body);
        Some(match header.type_ {
            abi::PERF_RECORD_SAMPLE => {
                let stamp = Stamp {
                    misc: header.misc,
                    pid: fields.u32()?,
                    tid: fields.u32()?,
                    time: fields.u64()?,
                };
                Self::Sample(stamp, fields)
            }
            abi::PERF_RECORD_LOST => Self::Lost(fields.skip(8)?.u64()?),
            abi::PERF_RECORD_THROTTLE => Self::Throttled,
            _ => Self::Other(header, body),
        })
    }
}

/// The unread part of a record.
pub(crate) struct Fields<'a>(pub(crate) &'a [u8]);

impl<'a> Fields<'a> {
    pub(crate) fn bytes(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    pub(crate) fn skip(&mut self, length: usize) -> Option<&mut Self> {
        self.bytes(length).map(|_| self)
    }

    pub(crate) fn u32(&mut self) -> Option<u32> {
        Some(u32::from_ne_bytes(*self.bytes(4)?.first_chunk()?))
    }

    pub(crate) fn u64(&mut self) -> Option<u64> {
        Some(u64::from_ne_bytes(*self.bytes(8)?.first_chunk()?))
    }

    /// A C string, which is the last field that can be read.
    pub(crate) fn string(self) -> Option<String> {
        let text = std::ffi::CStr::from_bytes_until_nul(self.0).ok()?;
        Some(text.to_string_lossy().into_owned())
    }
}
