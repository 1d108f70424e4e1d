//! A snapshot's folder: what it says of its machine, and how that is brought back.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use kvm_ioctls::{Cap, VcpuFd};
use vm_memory::GuestMemoryMmap;
use vpmu_core::{Cpuid, Layout};
use vpmu_kvm::{CachePlace, Options, VcpuPmuState};

use super::contents::{self, Checksum, Fingerprint, LONGEST_RUN};
use super::state::{SavedDisk, State};
use super::{Error, INITRD, KERNEL, MEMORY, STATE, disk_name, features};
use crate::board::Board;
use crate::devices::virtio::{Disk, DiskAccess, DiskFormat, DiskOptions, Mac, Tap};
use crate::error::{self, DiskError, Result};
use crate::vpmu_options::VpmuOptions;
use crate::{host, memory};

/// Several times that of the most vCPUs.
const LARGEST_STATE: u64 = 16 << 20;

/// A snapshot whose state is whole. Its RAM is checked as that is loaded.
pub struct Snapshot {
    folder: PathBuf,
    state: State,
}

fn open(path: &Path) -> Result<(File, u64), Error> {
    crate::boot::open(path).map_err(|error| Error::Read(path.into(), error))
}

/// Opens `path` as the disk that was `saved`, whose `copy` in the snapshot must stay as it is.
fn reopen(saved: &SavedDisk, path: &Path, options: DiskOptions, copy: &Path) -> Result<Disk> {
    let identity = |path: &Path| path.metadata().map(|file| (file.dev(), file.ino())).ok();
    let keeps_writes = options.access == DiskAccess::Writable;
    if keeps_writes && identity(copy).is_some_and(|copy| identity(path) == Some(copy)) {
        return Err(Error::OwnCopy(path.into()).into());
    }
    let remedy = match saved.has_copy {
        true => format!("copy {} to a new file, and use that", copy.display()),
        false => "use a copy from the time of the snapshot".into(),
    };
    match Disk::open_with(path, options) {
        Ok(disk)
            if contents::fingerprint(&*disk.backend, disk.size).ok() != Some(saved.contents) =>
        {
            Err(Error::OtherDisk {
                path: disk.path,
                remedy,
            }
            .into())
        }
        Err(error::Error::Disk(DiskError::InUse(path))) => {
            Err(Error::DiskInUse { path, remedy }.into())
        }
        opened => opened,
    }
}

impl Snapshot {
    /// Reads its state, and checks its kernel and initrd.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let (path, mut bytes) = (folder.join(STATE), Vec::new());
        let read = open(&path)?.0.take(LARGEST_STATE).read_to_end(&mut bytes);
        read.map_err(|error| Error::Read(path.clone(), error))?;
        let snapshot = Self {
            folder: folder.into(),
            state: State::decode(&bytes, &path)?,
        };
        snapshot.check(KERNEL, snapshot.state.kernel)?;
        snapshot
            .state
            .initrd
            .map_or(Ok(()), |initrd| snapshot.check(INITRD, initrd))?;
        Ok(snapshot)
    }

    fn check(&self, name: &str, expected: Fingerprint) -> Result<(), Error> {
        let path = self.folder.join(name);
        let (file, size) = open(&path)?;
        match contents::fingerprint(&file, size) {
            Ok(found) if found == expected => Ok(()),
            Ok(_) => Err(Error::Damaged(path, "does not match its checksum")),
            Err(error) => Err(Error::Read(path, error)),
        }
    }

    /// How many vCPUs it has.
    pub fn cpus(&self) -> u8 {
        self.state.vcpus.len() as u8
    }

    /// Its RAM, in bytes.
    pub fn memory(&self) -> u64 {
        self.state.memory_size
    }

    /// Its copy of the kernel.
    pub fn kernel(&self) -> PathBuf {
        self.folder.join(KERNEL)
    }

    /// Its copy of the initrd.
    pub fn initrd(&self) -> Option<PathBuf> {
        self.state.initrd.map(|_| self.folder.join(INITRD))
    }

    /// The kernel's command line.
    pub fn cmdline(&self) -> &str {
        &self.state.cmdline
    }

    /// Whether its machine had [`on_reset`](crate::Config::on_reset).
    pub fn reboots(&self) -> bool {
        self.state.reboots
    }

    /// Whose lease it had.
    pub fn tenant(&self) -> Option<&str> {
        self.state.tenant.as_deref()
    }

    /// [`Self::vpmu_options`] for a [`Config`](crate::Config).
    pub fn vpmu(&self, asked: Option<&VpmuOptions>) -> Result<Option<VpmuOptions>, Error> {
        let all = self.vpmu_options(asked.map(Options::from).as_ref())?;
        Ok(all.as_ref().map(VpmuOptions::basic_part_of))
    }

    /// Its vPMU, with whatever `asked` changes that the guest cannot tell.
    pub fn vpmu_options(&self, asked: Option<&Options>) -> Result<Option<Options>, Error> {
        let Some(text) = &self.state.vpmu else {
            return asked.map_or(Ok(None), |_| {
                Err(Error::Differs("has no PMU".into(), "the vPMU"))
            });
        };
        let mut own: Options = text.parse().map_err(|_| Error::Inconsistent("vPMU"))?;
        let Some(asked) = asked else {
            return Ok(Some(own));
        };
        let shape = (
            asked.model.or(own.model),
            asked.counters.or(own.counters),
            asked.bts.or(own.bts),
        );
        let changes_cpu = asked.cpu.is_some() || asked.keeps_cpu;
        if shape != (own.model, own.counters, own.bts) || changes_cpu || asked.lbr && !own.lbr {
            return Err(Error::Differs(
                format!("has the vPMU {own}"),
                "model=, counters=, cpu=, bts= and lbr=",
            ));
        }
        own.source = asked.source.or(own.source);
        own.only_steps = asked.only_steps;
        own.on_loss = asked.on_loss;
        Ok(Some(own))
    }

    /// Opens its disks, at their own paths or at `moved` ones, and checks that they are as it left them.
    /// Each of those says whether it may be written to.
    pub fn disks(&self, moved: &[(PathBuf, bool)]) -> Result<Vec<Disk>> {
        let raw =
            |(path, is_writable): &(PathBuf, _)| (path.clone(), DiskOptions::raw(*is_writable));
        self.disks_with(&Vec::from_iter(moved.iter().map(raw)))
    }

    /// The same for images of any format. A moved one is raw unless its options say otherwise.
    pub fn disks_with(&self, moved: &[(PathBuf, DiskOptions)]) -> Result<Vec<Disk>> {
        let saved = &self.state.disks;
        let count = saved
            .iter()
            .filter(|disk| disk.own_serial.is_none())
            .count();
        if !moved.is_empty() && moved.len() != count {
            return Err(Error::Count(count, "disk").into());
        }
        let (mut moved, mut disks) = (moved.iter(), Vec::new());
        for (index, saved) in saved.iter().enumerate() {
            let name = disk_name(index);
            let copy = self.folder.join(&name);
            if let Some(serial) = &saved.own_serial {
                self.check(&name, saved.contents)?;
                disks.push(Disk::built_in(&copy, serial)?);
                continue;
            }
            let (path, mut options) = match moved.next() {
                Some((_, options))
                    if saved.is_writable && options.access == DiskAccess::ReadOnly =>
                {
                    return Err(Error::Differs(format!("writes to disk {index}"), "`,ro`").into());
                }
                Some((path, options)) => (path, *options),
                // Its writes are nowhere else.
                None if saved.is_ephemeral => {
                    let access = DiskAccess::Ephemeral;
                    (
                        &copy,
                        DiskOptions {
                            access,
                            ..DiskOptions::default()
                        },
                    )
                }
                None => {
                    let options = DiskOptions {
                        format: Some(saved.format),
                        allows_any_backing: saved.allows_any_backing,
                        access: DiskAccess::Writable,
                    };
                    (&saved.path, options)
                }
            };
            // The guest may have written any header.
            options.format.get_or_insert(DiskFormat::Raw);
            if !saved.is_writable {
                options.access = DiskAccess::ReadOnly;
            }
            disks.push(reopen(saved, path, options, &copy)?);
        }
        Ok(disks)
    }

    /// Attaches to its own taps, or to `others`. The guest keeps its addresses.
    pub fn taps(&self, others: &[(String, Option<Mac>)]) -> Result<Vec<Tap>> {
        let open = |(name, mac): (String, Mac)| Tap::open(&name, Some(mac));
        self.cards(others)?.into_iter().map(open).collect()
    }

    /// The names and addresses that [`Self::taps`] would use. A name may be [`Tap::USER`].
    pub fn cards(&self, others: &[(String, Option<Mac>)]) -> Result<Vec<(String, Mac)>, Error> {
        let saved = &self.state.taps;
        if !others.is_empty() && others.len() != saved.len() {
            return Err(Error::Count(saved.len(), "net"));
        }
        let card = |(index, (own, mac)): (usize, &(String, Mac))| match others.get(index) {
            Some((_, Some(other))) if other != mac => {
                Err(Error::Differs(format!("has the address {mac}"), "mac="))
            }
            // The two kinds have different features.
            Some((name, _)) if (name == Tap::USER) != (own == Tap::USER) => {
                let kind = if own == Tap::USER { own } else { "tap" };
                Err(Error::Differs(format!("has a {kind}"), "this --net"))
            }
            other => Ok((other.map_or(own, |(name, _)| name).clone(), *mac)),
        };
        saved.iter().enumerate().map(card).collect()
    }

    /// Whether its guest has a network.
    pub fn has_taps(&self) -> bool {
        !self.state.taps.is_empty()
    }

    pub(crate) fn layout(&self) -> Option<Layout> {
        self.state.layout
    }

    pub(crate) fn pmu(&self, vcpu: u16) -> Option<&VcpuPmuState> {
        self.state.vcpus.get(usize::from(vcpu))?.pmu.as_ref()
    }

    pub(crate) fn can_have_code_cache(&self) -> bool {
        CachePlace::suits(&self.state.cpuid, self.cpus())
    }

    /// The guest's CPUID, if this host, which would give a new guest `offered`, has all of it.
    pub(crate) fn cpuid_within(&self, offered: &Cpuid) -> Result<Cpuid, Error> {
        let (ours, theirs) = (
            host::vendor(),
            self.state.host_vendor.escape_debug().to_string(),
        );
        let mut saved = self.state.cpuid.clone();
        crate::cpuid::hide_unusable(&mut saved);
        let lack = match ours == theirs {
            true => features::lack(&saved, offered),
            false => Some(format!("its CPU is {ours}, and the snapshot's {theirs}")),
        };
        lack.map_or(Ok(saved), |lack| Err(Error::Unrunnable(lack)))
    }

    /// Restores all but our own vPMU, which is for each vCPU's thread to do.
    pub(crate) fn restore(&self, board: &mut Board, vcpus: &[VcpuFd]) -> Result<()> {
        let state = &self.state;
        let has_pmus = state
            .vcpus
            .iter()
            .all(|vcpu| vcpu.pmu.is_some() == board.pmu.is_emulated());
        if vcpus.len() != state.vcpus.len() || !has_pmus {
            return Err(Error::Inconsistent("vCPUs").into());
        }
        memory::wipe(&board.memory)?;
        self.load_memory(&board.memory)?;

        let has_kvms_pmu = state.vpmu.is_some() && !board.pmu.is_emulated();
        // They were saved one after another, and none may go back.
        let tsc = state.vcpus.iter().filter_map(|vcpu| vcpu.kvm.tsc()).max();
        // Linux takes its time from either clock, and checks one against the other.
        let away = self.time_away();
        let ticks = away.as_micros() * u128::from(state.tsc_khz) / 1000;
        let tsc = tsc.map(|tsc| tsc.wrapping_add(ticks as u64));
        for (vcpu, saved) in vcpus.iter().zip(&state.vcpus) {
            // Within 250 ppm, as two calibrations of one crystal are.
            let is_near = board.tsc_khz.abs_diff(state.tsc_khz) <= state.tsc_khz / 4000;
            // Without scaling KVM accepts a higher rate too, and only catches up at each exit.
            let can_scale = board.vm.check_extension(Cap::TscControl);
            if !(is_near || can_scale && vcpu.set_tsc_khz(state.tsc_khz).is_ok()) {
                let (ours, theirs) = (board.tsc_khz, state.tsc_khz);
                let why = format!(
                    "its TSC runs at {ours} kHz, and cannot be scaled to the guest's {theirs}"
                );
                return Err(Error::Unrunnable(why).into());
            }
            saved.kvm.restore(vcpu, tsc, has_kvms_pmu)?;
            // Tells the guest's watchdogs that it was stopped, if it has KVM's clock.
            let _ = vcpu.kvmclock_ctrl();
        }
        board.tsc_khz = state.tsc_khz;
        state.chipset.restore(&board.vm, away)?;
        board.pmu.restore(&state.hooks, &board.memory, &vcpus[0])?;
        board.bus.restore(&state.bus)
    }

    /// How far the guest's clocks must advance to be right. Without KVM's clock it could not be
    /// told that it was stopped, so then they go on from where they were.
    fn time_away(&self) -> Duration {
        let has_kvms_clock = self
            .state
            .vcpus
            .iter()
            .any(|vcpu| vcpu.kvm.has_kvms_clock());
        let taken_at = self.state.taken_at.filter(|_| has_kvms_clock);
        let away = taken_at.and_then(|at| SystemTime::UNIX_EPOCH.elapsed().ok()?.checked_sub(at));
        away.unwrap_or_default()
    }

    pub(crate) fn load_memory(&self, memory: &GuestMemoryMmap) -> Result<(), Error> {
        let path = self.folder.join(MEMORY);
        let mut file = BufReader::new(open(&path)?.0);
        let (mut checksum, mut buffer) = (Checksum::default(), vec![0; LONGEST_RUN]);
        let mut unpack = || -> io::Result<()> {
            while !file.fill_buf()?.is_empty() {
                let mut header = [[0; 8]; 2];
                file.read_exact(header.as_flattened_mut())?;
                let [offset, length] = header.map(u64::from_le_bytes);
                let run = buffer
                    .get_mut(..length as usize)
                    .filter(|run| !run.is_empty());
                let run = run.ok_or(io::ErrorKind::InvalidData)?;
                file.read_exact(run)?;
                checksum.add(offset, run);
                memory::write_at(memory, offset, run).ok_or(io::ErrorKind::InvalidData)?;
            }
            Ok(())
        };
        match unpack() {
            Ok(()) if checksum.finish(memory::size(memory)) == self.state.memory => Ok(()),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Err(Error::Damaged(path, "is cut short"))
            }
            Err(error) if error.kind() != io::ErrorKind::InvalidData => {
                Err(Error::Read(path, error))
            }
            _ => Err(Error::Damaged(path, "does not match its checksum")),
        }
    }
}
