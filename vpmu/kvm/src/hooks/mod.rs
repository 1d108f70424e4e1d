//! The places in a guest's text where an OUT has been put over the first two bytes, so that a vCPU
//! which gets there exits to us.
//!
//! Unlike a breakpoint, this leaves the guest its debug registers and its own INT3s. The #GP handler
//! is hooked for good if the vPMU needs it for RDPMC. Every other hook is there for followers.

mod passage;
mod prologue;

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use vpmu_core::Cpuid;
use vpmu_guest::{AddressSpace, LinearAddress};

use crate::error::{Error, Result};
use crate::host::lock;
pub(crate) use passage::Passage;
use prologue::Prologue;

pub(crate) const HOOK_PORT: u8 = 0xe4;
const OUT: u8 = 0xe6;
pub(crate) const OUT_SIZE: u64 = 2;
/// Each vector's handler and a few returns, several times over.
const MAX_HOOKS: usize = 1024;
/// A traced task comes and goes with every context switch.
const LINGER: Duration = Duration::from_millis(200);

/// Hides what would take events past a hook, or object to one: FRED, and CET.
pub(crate) fn hide_conflicting_features(cpuid: &mut Cpuid) {
    const ECX_SHADOW_STACK: u32 = 1 << 7;
    const EDX_BRANCH_TRACKING: u32 = 1 << 20;
    const EAX_FRED: u32 = 1 << 17;
    for leaf in cpuid.0.iter_mut().filter(|leaf| leaf.function == 7) {
        if leaf.index == Some(1) {
            leaf.eax &= !EAX_FRED;
        } else if leaf.index.unwrap_or(0) == 0 {
            leaf.ecx &= !ECX_SHADOW_STACK;
            leaf.edx &= !EDX_BRANCH_TRACKING;
        }
    }
}

pub(crate) fn is_hooked(address: LinearAddress, space: &AddressSpace) -> bool {
    space.read(address) == Some([OUT, HOOK_PORT])
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Site {
    /// The handler of this vector.
    Entry(u8),
    /// The #GP handler, which may have a second OUT to this port after the first.
    Rdpmc(Option<u8>),
    /// An IRET or SYSRET.
    Return,
}

#[derive(Clone, Copy)]
pub(crate) struct Hook {
    pub(crate) address: LinearAddress,
    pub(crate) site: Site,
    pub(crate) original: [u8; 8],
}

impl Hook {
    fn patch(&self) -> impl DoubleEndedIterator<Item = (u64, [u8; 2])> {
        let second = match self.site {
            Site::Rdpmc(port) => port.map(|port| (OUT_SIZE, [OUT, port])),
            _ => None,
        };
        [(0, [OUT, HOOK_PORT])].into_iter().chain(second)
    }

    fn length(&self) -> usize {
        self.patch().count() * OUT_SIZE as usize
    }

    fn covers(&self, address: LinearAddress) -> bool {
        address.0.wrapping_sub(self.address.0) < self.length() as u64
    }

    /// Whether the displaced instructions are among those that handlers usually start with.
    pub(crate) fn has_known_prologue(&self) -> bool {
        self.prologue().is_some()
    }

    fn prologue(&self) -> Option<Prologue> {
        Prologue::decode(&self.original, self.length())
    }

    fn is_in_place(&self, space: &AddressSpace) -> bool {
        self.patch()
            .all(|(offset, out)| space.read(self.address.plus(offset)) == Some(out))
    }

    fn apply(&self, space: &AddressSpace) {
        for (offset, out) in self.patch() {
            space.write_pair(self.address.plus(offset), out);
        }
    }

    /// Leaves alone what the guest has written over it.
    fn undo(&self, space: &AddressSpace) {
        if self.is_in_place(space) {
            for (offset, _) in self.patch().rev() {
                let original = [0, 1].map(|byte| self.original[offset as usize + byte]);
                space.write_pair(self.address.plus(offset), original);
            }
        }
    }
}

/// It stays when its patch has gone, for a vCPU that has run the OUT and not yet asked.
struct Known {
    hook: Hook,
    is_wanted: bool,
    /// By so many vCPUs, which are stepping through the displaced bytes.
    lifts: u32,
    /// The lower, the older.
    serial: u64,
}

#[derive(Default)]
struct State {
    known: HashMap<u64, Known>,
    for_rdpmc: Option<Hook>,
    followers: u32,
    /// When the last of them stopped, while their hooks are still in place.
    unused_since: Option<Instant>,
    removals: u64,
    installs: u64,
}

impl State {
    /// Forgets the oldest hook that is no longer in the guest's text, as after a kexec.
    fn make_room(&mut self, space: &AddressSpace) -> Result<()> {
        let is_gone = |known: &&Known| known.lifts == 0 && !known.hook.is_in_place(space);
        let oldest = (self.known.values().filter(is_gone)).min_by_key(|known| known.serial);
        let address = oldest.ok_or(Error::TooManyHooks(MAX_HOOKS))?.hook.address;
        self.known.remove(&address.0);
        Ok(())
    }

    fn add(&mut self, hook: Hook, lifts: u32) {
        self.installs += 1;
        let known = Known {
            is_wanted: true,
            serial: self.installs,
            hook,
            lifts,
        };
        self.known.insert(hook.address.0, known);
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedHook {
    address: u64,
    site: Site,
    original: [u8; 8],
    is_for_rdpmc: bool,
}

/// A VM's hooks.
#[derive(Default)]
pub(crate) struct Hooks(Mutex<State>);

impl Hooks {
    /// No vCPU may be stepping through one.
    pub(crate) fn save(&self) -> Vec<SavedHook> {
        let state = lock(&self.0);
        let saved = |Known { hook, .. }: &Known| SavedHook {
            address: hook.address.0,
            site: hook.site,
            original: hook.original,
            is_for_rdpmc: state
                .for_rdpmc
                .is_some_and(|own| own.address == hook.address),
        };
        state
            .known
            .values()
            .filter(|known| known.is_wanted)
            .map(saved)
            .collect()
    }

    /// Takes these to be the ones in the guest's RAM. No vCPU may be followed.
    pub(crate) fn restore(&self, hooks: &[SavedHook]) {
        let state = &mut *lock(&self.0);
        *state = State {
            removals: state.removals + 1,
            unused_since: Some(Instant::now()),
            ..State::default()
        };
        for saved in hooks.iter().take(MAX_HOOKS) {
            let hook = Hook {
                address: LinearAddress(saved.address),
                site: saved.site,
                original: saved.original,
            };
            state.for_rdpmc = saved.is_for_rdpmc.then_some(hook).or(state.for_rdpmc);
            state.add(hook, 0);
        }
    }

    pub(crate) fn find(&self, address: LinearAddress) -> Option<Hook> {
        lock(&self.0).known.get(&address.0).map(|known| known.hook)
    }

    /// The hook that the next instruction at `address` belongs to.
    pub(crate) fn in_place_at(&self, address: LinearAddress, space: &AddressSpace) -> Option<Hook> {
        self.find(address).filter(|hook| hook.is_in_place(space))
    }

    /// Reads code as the guest has it.
    pub(crate) fn read_unhooked(
        &self,
        start: LinearAddress,
        code: &mut [u8],
        space: &AddressSpace,
    ) -> Option<()> {
        let state = lock(&self.0);
        space.read_into(start, code)?;
        for Known { hook, .. } in state
            .known
            .values()
            .filter(|known| known.hook.is_in_place(space))
        {
            let rest = code.get_mut(hook.address.0.wrapping_sub(start.0) as usize..);
            if let Some(displaced) = rest.and_then(|rest| rest.get_mut(..hook.length())) {
                displaced.copy_from_slice(&hook.original[..hook.length()]);
            }
        }
        Some(())
    }

    pub(crate) fn for_rdpmc(&self) -> Option<Hook> {
        lock(&self.0).for_rdpmc
    }

    /// Hooks `address`, and returns whether that took a change.
    pub(crate) fn install(
        &self,
        address: LinearAddress,
        site: Site,
        space: &AddressSpace,
    ) -> Result<bool> {
        let state = &mut *lock(&self.0);
        let is_for_rdpmc = matches!(site, Site::Rdpmc(_));
        let Some(mut original) = space.read(address) else {
            return Ok(false);
        };
        let mut lifts = 0;
        match state.known.get(&address.0) {
            Some(known) if known.lifts > 0 || known.hook.is_in_place(space) => {
                if !is_for_rdpmc || known.hook.site == site {
                    return Ok(false);
                }
                (original, lifts) = (known.hook.original, known.lifts);
            }
            None if state.known.len() == MAX_HOOKS => state.make_room(space)?,
            _ => {}
        }
        let hook = Hook {
            address,
            site,
            original,
        };
        if lifts == 0 {
            hook.apply(space);
        }
        state.add(hook, lifts);
        state.for_rdpmc = is_for_rdpmc.then_some(hook).or(state.for_rdpmc);
        Ok(true)
    }

    /// Puts the displaced bytes back until [`Self::lower`]. Other vCPUs pass unseen meanwhile.
    fn lift(&self, hook: &Hook, space: &AddressSpace) {
        if let Some(known) = lock(&self.0).known.get_mut(&hook.address.0) {
            known.lifts += 1;
            known.hook.undo(space);
        }
    }

    fn lower(&self, hook: &Hook, space: &AddressSpace) {
        if let Some(known) = lock(&self.0).known.get_mut(&hook.address.0) {
            known.lifts = known.lifts.saturating_sub(1);
            if known.lifts == 0 && known.is_wanted {
                known.hook.apply(space);
            }
        }
    }

    /// Keeps the followers' hooks until [`Self::release`]. Returns how often they have been removed.
    pub(crate) fn claim(&self) -> u64 {
        let mut state = lock(&self.0);
        state.followers += 1;
        state.unused_since = None;
        state.removals
    }

    pub(crate) fn release(&self) {
        let mut state = lock(&self.0);
        state.followers -= 1;
        state.unused_since = (state.followers == 0).then(Instant::now);
    }

    /// Removes the followers' hooks, if there has been none for a while.
    pub(crate) fn tidy(&self, space: &AddressSpace) {
        let mut state = lock(&self.0);
        if state
            .unused_since
            .take_if(|since| since.elapsed() > LINGER)
            .is_some()
        {
            state.removals += 1;
            for known in state
                .known
                .values_mut()
                .filter(|known| !matches!(known.hook.site, Site::Rdpmc(_)))
            {
                known.is_wanted = false;
                known.hook.undo(space);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use vm_memory::{GuestAddress, GuestMemoryMmap};
    use vpmu_guest::PagingRegisters;

    use super::*;

    #[test]
    fn a_full_table_forgets_only_hooks_that_have_gone() {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 1 << 16)]).unwrap();
        let space = AddressSpace::new(&memory, PagingRegisters::default());
        let (hooks, at) = (Hooks::default(), |n: usize| LinearAddress(16 * n as u64));
        let install = |n| hooks.install(at(n), Site::Return, &space);
        assert!((0..MAX_HOOKS).all(|n| install(n).unwrap()));
        let refusal = install(MAX_HOOKS).unwrap_err().to_string();
        assert!(refusal.contains("cannot hook"), "{refusal}");

        // Another kernel has taken the place of two.
        for n in [7, 5] {
            space.write(at(n), &[0x90; 2]).unwrap();
        }
        assert!(install(MAX_HOOKS).unwrap() && is_hooked(at(MAX_HOOKS), &space));
        let known = [4, 5, 7].map(|n| hooks.find(at(n)).is_some());
        assert_eq!(known, [true, false, true]);
    }
}
