//! The device's calls, as `guest-kmod/include/uapi/linux/vpmu.h` has them.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use vpmu_ioctl::arguments;
pub(crate) use vpmu_ioctl::{Head, call};
use zerocopy::{FromBytes, IntoBytes};

use crate::Count;

pub(crate) const MAX_COUNTERS: usize = 16;
pub(crate) const TARGET_THREAD: u32 = 0;
pub(crate) const TARGET_CPU: u32 = 1;
pub(crate) const MESSAGE_OVERFLOW: u32 = 1;

pub(crate) const MARK_ARRIVES: u64 = 0x8000_0001 << 32;
pub(crate) const MARK_DEPARTS: u64 = 0x8000_0002 << 32;
const RECORDS_PER_READ: usize = 64;

const FIRST_CALL: u32 = 0xbd00;

arguments! {
    Info = 0xbd00 { supply: u32, available: u32, counters: u32, state: u32 }
    Allocate = 0xbd01 { count: u32, counters: u32 }
    Free = 0xbd02 { counters: u32, reserved: u32 }
    Configure = 0xbd03 { counters: u32, reserved: u32, configs: [Config; MAX_COUNTERS] }
    Write = 0xbd04 { counters: u32, reserved: u32, values: [u64; MAX_COUNTERS] }
    Read = 0xbd05 { counters: u32, state: u32, counts: [Count; MAX_COUNTERS] }
    Attach = 0xbd06 { target: u32, id: i32 }
    TraceConfigure = 0xbd0a { rings: u32, capacity: u32, threshold: u32, reserved: u32 }
    TraceStatus = 0xbd0b { first: u64, end: u64, dropped: u64 }
    TraceRead = 0xbd0c { index: u64, count: u32, reserved: u32, records: [[u64; 2]; RECORDS_PER_READ] }
    TraceDrain = 0xbd0d { index: u64, count: u32, reserved: u32, records: [[u64; 2]; RECORDS_PER_READ] }
    TraceClear = 0xbd0e { end: u64 }
}

/// The calls that take no argument.
#[derive(Clone, Copy)]
pub(crate) enum Command {
    Detach = 7,
    Start = 8,
    Stop = 9,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct Config {
    pub(crate) kind: u32,
    pub(crate) rings: u32,
    pub(crate) config: u64,
    pub(crate) period: u64,
}

#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct Overflow {
    pub(crate) counter: u32,
    pub(crate) cpu: u32,
    pub(crate) tid: i32,
    pub(crate) dropped: u32,
    pub(crate) periods: u64,
    pub(crate) value: u64,
    pub(crate) ip: u64,
    pub(crate) time_ns: u64,
}

#[allow(unsafe_code)]
pub(crate) fn command(device: BorrowedFd, command: Command) -> io::Result<()> {
    // SAFETY: these calls touch none of our memory.
    check(unsafe {
        libc::ioctl(
            device.as_raw_fd(),
            (FIRST_CALL + command as u32) as _,
            0usize,
        )
    })
}

fn check(result: libc::c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(test)]
mod tests {
    use vpmu_headers::{Header, layout};
    use vpmu_ioctl::Argument as _;

    use super::*;
    use crate::{Rings, State};

    #[test]
    fn the_drivers_header_agrees() {
        let mut header = Header::new("guest-kmod/include/uapi/linux/vpmu.h");
        layout!(header, Config = "vpmu_config": rings, config, period);
        layout!(header, Count = "vpmu_count": value, counted_ns, missed_ns);
        layout!(header, Info = "vpmu_info" after Head: supply, available, counters, state);
        layout!(header, Allocate = "vpmu_allocate" after Head: count, counters);
        layout!(header, Free = "vpmu_free" after Head: counters, reserved);
        layout!(header, Configure = "vpmu_configure" after Head: counters, configs);
        layout!(header, Write = "vpmu_write" after Head: counters, values);
        layout!(header, Read = "vpmu_read" after Head: counters, state, counts);
        layout!(header, Attach = "vpmu_attach" after Head: target, id);
        layout!(header, Overflow = "vpmu_overflow" after Head:
            counter, cpu, tid, dropped, periods, value, ip, time_ns);
        layout!(header, TraceConfigure = "vpmu_trace_configure" after Head: rings, capacity, threshold);
        layout!(header, TraceStatus = "vpmu_trace_status" after Head: first, end, dropped);
        layout!(header, TraceRead = "vpmu_trace_read" after Head: index, count, records);
        layout!(header, TraceDrain = "vpmu_trace_read" after Head: index, count, records);
        layout!(header, TraceClear = "vpmu_trace_clear" after Head: end);
        header.expect("VPMU_MARK_ARRIVES >> 32", MARK_ARRIVES >> 32);
        header.expect("VPMU_MARK_DEPARTS >> 32", MARK_DEPARTS >> 32);
        for (name, value) in [
            ("TRACE_CONFIGURE", TraceConfigure::CALL),
            ("TRACE_STATUS", TraceStatus::CALL),
            ("TRACE_READ", TraceRead::CALL),
            ("TRACE_DRAIN", TraceDrain::CALL),
            ("TRACE_CLEAR", TraceClear::CALL),
            ("INFO", Info::CALL),
            ("ALLOCATE", Allocate::CALL),
            ("FREE", Free::CALL),
            ("CONFIGURE", Configure::CALL),
            ("WRITE", Write::CALL),
            ("READ", Read::CALL),
            ("ATTACH", Attach::CALL),
            ("DETACH", FIRST_CALL + Command::Detach as u32),
            ("START", FIRST_CALL + Command::Start as u32),
            ("STOP", FIRST_CALL + Command::Stop as u32),
            ("TARGET_THREAD", TARGET_THREAD),
            ("TARGET_CPU", TARGET_CPU),
            ("MESSAGE_OVERFLOW", MESSAGE_OVERFLOW),
        ] {
            header.expect(&format!("VPMU_{name}"), value.into());
        }
        let states = State::all()
            .iter_names()
            .map(|(name, flag)| (name, flag.bits()));
        let rings = Rings::all()
            .iter_names()
            .map(|(name, flag)| (name, flag.bits()));
        for (name, value) in states.chain(rings) {
            header.expect(&format!("VPMU_{name}"), value.into());
        }
        header.check();
    }
}
