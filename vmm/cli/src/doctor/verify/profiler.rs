//! Records a guest's known work from the host.

use std::fs::{self, File};
use std::io::Seek;
use std::panic::resume_unwind;
use std::thread;

use nix::sys::memfd::{MFdFlags, memfd_create};
use object::Object;
use tallyvm_machine::control::Sampling;
use vpmu_profile::{Format, Profile};

use super::guest::Guest;
use super::probes::{COMM, Probe};
use crate::record::{self, Session};

/// The samples of one guest's user mode.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Samples {
    pub(super) all: i64,
    /// Those that name our process.
    pub(super) ours: i64,
    /// Those of ours that are in either loop, beneath its caller.
    pub(super) whole: i64,
    /// Those of ours that are in the heavy loop.
    pub(super) heavy: i64,
}

impl Samples {
    fn of_folded(text: &str) -> Self {
        let mut samples = Self::default();
        for (stack, count) in text.lines().filter_map(|line| line.rsplit_once(' ')) {
            let frames = Vec::from_iter(stack.split(';'));
            let count = count.parse::<i64>();
            let ([_, "guest-user", comm, frames @ ..], Ok(count)) = (&frames[..], count) else {
                continue;
            };
            samples.all += count;
            if *comm != COMM {
                continue;
            }
            let has = |function| frames.iter().any(|frame| frame.ends_with(function));
            let (heavy, light) = (has("loops::heavy"), has("loops::light"));
            samples.ours += count;
            samples.whole += count * i64::from((heavy || light) && has("loops::split"));
            samples.heavy += count * i64::from(heavy);
        }
        samples
    }
}

/// Whether our functions can be named at all.
pub(super) fn has_symbols() -> bool {
    let file = fs::read("/proc/self/exe").unwrap_or_default();
    object::File::parse(&file[..]).is_ok_and(|file| file.symbol_table().is_some())
}

/// Samples the guest while it runs `rounds` at a time, until `is_enough`.
pub(super) fn record(
    guest: &mut Guest,
    sampling: Sampling,
    rounds: u64,
    mut is_enough: impl FnMut() -> bool + Send,
) -> anyhow::Result<Samples> {
    let mut file = File::from(memfd_create("recording", MFdFlags::MFD_CLOEXEC)?);
    let session = Session::of_vm(
        &guest.name,
        sampling.into(),
        file.try_clone()?,
        record::warn,
    )?;
    thread::scope(|scope| {
        let work = scope.spawn(|| {
            loop {
                let [] = guest.ask(Probe::Work(rounds))?;
                if is_enough() {
                    return anyhow::Ok(());
                }
            }
        });
        session.run(|| work.is_finished())?;
        work.join().unwrap_or_else(|panic| resume_unwind(panic))
    })?;

    file.rewind()?;
    let mut folded = Vec::new();
    Profile::read(file)?.export(Format::Folded, &mut folded)?;
    Ok(Samples::of_folded(&String::from_utf8_lossy(&folded)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_named_and_whole_stacks_count_as_such() {
        let folded = "vm;guest-user;tallyvm-verify;main;a::loops::split;a::loops::heavy 70
vm;guest-user;tallyvm-verify;main;a::loops::split;a::loops::light 20
vm;guest-user;tallyvm-verify;a::loops::heavy 5
vm;guest-user;tallyvm-verify;[unknown] 3
vm;guest-user;[unknown] 2
vm;hypervisor;tallyvm-verify;a::loops::split;a::loops::heavy;[exit:nmi] 9";
        let expected = Samples {
            all: 100,
            ours: 98,
            whole: 90,
            heavy: 75,
        };
        assert_eq!(Samples::of_folded(folded), expected);
    }
}
