//! The nodes that the guest knows, and which of them hold a descriptor.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::{CStr, CString};
use std::io::Result;

use nix::errno::Errno;
use virtiofsd::filesystem::{Context, Entry, FileSystem};
use virtiofsd::fuse::ROOT_ID;

/// A guest that never forgets must not fill the host's memory.
const MOST_NODES: usize = 1 << 24;
/// The most descriptors that one request adds: a node's and a handle's.
const PER_REQUEST: usize = 2;

/// The file system beneath, in which every node and every handle costs a descriptor.
pub(crate) trait Files: FileSystem<Inode = u64, Handle = u64> {}

impl<F: FileSystem<Inode = u64, Handle = u64>> Files for F {}

#[derive(Default)]
struct Node {
    /// Its ID beneath, of which we hold one reference. `None` while it is asleep.
    inner: Option<u64>,
    /// Where it was last seen.
    parent: u64,
    name: CString,
    /// The guest made it without a name, and that one is ours.
    has_stand_in: bool,
    handles: u64,
    /// What tells it from another file that has taken its place.
    number: u64,
    kind: u32,
    /// References: the guest's, and those of the nodes that have it as their parent.
    lookups: u64,
    children: u64,
    /// The handles and requests that keep it awake.
    pins: u64,
    last_use: u64,
}

pub(super) struct Table {
    nodes: HashMap<u64, Node>,
    /// By their IDs beneath.
    awake: HashMap<u64, u64>,
    /// Those that are awake and not pinned, by last use.
    idle: BTreeMap<u64, u64>,
    /// Inode numbers and IDs. Files on different mounts may share a number.
    asleep: BTreeSet<(u64, u64)>,
    handles: usize,
    descriptors: usize,
    /// Gives out IDs and times of use.
    clock: u64,
}

impl Table {
    pub(super) fn new(descriptors: usize) -> Self {
        let root = Node {
            inner: Some(ROOT_ID),
            pins: 1,
            ..Node::default()
        };
        Self {
            nodes: [(ROOT_ID, root)].into(),
            awake: [(ROOT_ID, ROOT_ID)].into(),
            idle: BTreeMap::new(),
            asleep: BTreeSet::new(),
            handles: 0,
            descriptors,
            clock: ROOT_ID,
        }
    }

    pub(super) fn clear(&mut self) {
        *self = Self::new(self.descriptors);
    }

    /// Calls `request` with the nodes' IDs beneath, and with room for what it may open.
    pub(super) fn with<const N: usize, T>(
        &mut self,
        files: &impl Files,
        ids: [u64; N],
        request: impl FnOnce(&mut Self, [u64; N]) -> Result<T>,
    ) -> Result<T> {
        let (mut inner, mut pinned) = ([0; N], 0);
        let woken = ids.iter().try_for_each(|&id| {
            inner[pinned] = self.wake(files, id)?;
            self.pin(id);
            pinned += 1;
            Ok(())
        });
        let result = woken.and_then(|()| {
            self.make_room(files);
            request(self, inner)
        });
        ids[..pinned].iter().for_each(|&id| self.unpin(files, id));
        result
    }

    /// Looks a name up for the guest. A file that it knows keeps its ID, even if it was asleep.
    pub(super) fn lookup(&mut self, files: &impl Files, parent: u64, name: &CStr) -> Result<Entry> {
        self.with(files, [parent], |table, [inner]| {
            let entry = files.lookup(ourselves(), inner, name)?;
            let number = entry.attr.ino;
            let sleepers = table.asleep.range((number, 0)..=(number, u64::MAX));
            for (_, id) in sleepers.copied().collect::<Vec<_>>() {
                if table.awake.contains_key(&entry.inode) {
                    break;
                }
                // If it is the same file, it wakes with the same ID beneath.
                let _ = table.wake(files, id);
            }
            table.admit(files, parent, name, entry)
        })
    }

    /// Takes over the reference in an entry from beneath, and gives the guest one to our node.
    pub(super) fn admit(
        &mut self,
        files: &impl Files,
        parent: u64,
        name: &CStr,
        entry: Entry,
    ) -> Result<Entry> {
        let id = match self.awake.get(&entry.inode) {
            Some(&id) => {
                files.forget(ourselves(), entry.inode, 1);
                id
            }
            None if self.nodes.len() >= MOST_NODES => {
                files.forget(ourselves(), entry.inode, 1);
                return Err(Errno::ENOMEM.into());
            }
            None => {
                let id = self.tick();
                let node = Node {
                    inner: Some(entry.inode),
                    number: entry.attr.ino,
                    kind: entry.attr.mode & libc::S_IFMT,
                    ..Node::default()
                };
                self.nodes.insert(id, node);
                self.awake.insert(entry.inode, id);
                id
            }
        };
        self.pin(id);
        self.node(parent).children += 1;
        let node = self.node(id);
        node.lookups += 1;
        // The guest has found the stand-in, and moved it.
        node.has_stand_in &= (node.parent, &*node.name) == (parent, name);
        node.name = name.into();
        let former = std::mem::replace(&mut node.parent, parent);
        if let Some(node) = self.nodes.get_mut(&former) {
            node.children -= 1;
            self.retire(files, former);
        }
        self.unpin(files, id);
        Ok(Entry { inode: id, ..entry })
    }

    pub(super) fn forget(&mut self, files: &impl Files, id: u64, count: u64) {
        if let Some(node) = self.nodes.get_mut(&id) {
            node.lookups = node.lookups.saturating_sub(count);
            self.retire(files, id);
        }
    }

    /// An open file stays awake, since it may lose its name.
    pub(super) fn opened(&mut self, id: u64) {
        self.handles += 1;
        self.node(id).handles += 1;
        self.pin(id);
    }

    pub(super) fn closed(&mut self, files: &impl Files, id: u64) {
        self.handles -= 1;
        self.node(id).handles -= 1;
        if self.node(id).handles == 0 {
            self.drop_stand_in(files, id);
        }
        self.unpin(files, id);
    }

    /// The node's name is to go when it is closed, or gets a real one.
    pub(super) fn set_nameless(&mut self, id: u64) {
        self.node(id).has_stand_in = true;
    }

    /// Returns whether that has removed a name.
    pub(super) fn drop_stand_in(&mut self, files: &impl Files, id: u64) -> bool {
        let node = self.node(id);
        if !std::mem::take(&mut node.has_stand_in) {
            return false;
        }
        let (parent, name) = (node.parent, node.name.clone());
        let unlink = |_: &mut Self, [inner]: [u64; 1]| files.unlink(ourselves(), inner, &name);
        self.with(files, [parent], unlink).is_ok()
    }

    /// Returns the node's ID beneath, after looking up it and its ancestors if they are asleep.
    fn wake(&mut self, files: &impl Files, id: u64) -> Result<u64> {
        let (mut sleepers, mut at) = (Vec::new(), id);
        let mut inner = loop {
            let node = self.nodes.get(&at).ok_or(Errno::EBADF)?;
            match node.inner {
                Some(inner) => break inner,
                // The host's renames can leave two folders each last seen in the other.
                None if sleepers.len() > self.asleep.len() => return Err(Errno::ESTALE.into()),
                None => sleepers.push(std::mem::replace(&mut at, node.parent)),
            }
        };
        for &sleeper in sleepers.iter().rev() {
            inner = self.with(files, [at], |table, [parent]| {
                table.reopen(files, parent, sleeper)
            })?;
            at = sleeper;
        }
        Ok(inner)
    }

    fn reopen(&mut self, files: &impl Files, inner_parent: u64, id: u64) -> Result<u64> {
        let node = &self.nodes[&id];
        // ESTALE makes the guest's kernel walk the path afresh.
        let entry = (files.lookup(ourselves(), inner_parent, &node.name)).map_err(|error| {
            match error.raw_os_error() {
                Some(libc::ENOENT) => Errno::ESTALE.into(),
                _ => error,
            }
        })?;
        let is_same = (entry.attr.ino, entry.attr.mode & libc::S_IFMT) == (node.number, node.kind);
        if !is_same || self.awake.contains_key(&entry.inode) {
            files.forget(ourselves(), entry.inode, 1);
            return Err(Errno::ESTALE.into());
        }
        self.asleep.remove(&(node.number, id));
        self.awake.insert(entry.inode, id);
        self.node(id).inner = Some(entry.inode);
        self.make_idle(id);
        Ok(entry.inode)
    }

    /// Puts the nodes that have been idle longest to sleep.
    fn make_room(&mut self, files: &impl Files) {
        while self.awake.len() + self.handles + PER_REQUEST > self.descriptors
            && let Some((_, id)) = self.idle.pop_first()
        {
            let node = self.node(id);
            let (inner, number) = (node.inner.take(), node.number);
            self.asleep.insert((number, id));
            self.close(files, inner);
        }
    }

    /// Removes a node to which nothing refers, and then its ancestors likewise.
    fn retire(&mut self, files: &impl Files, mut id: u64) {
        while let Some(node) = self.nodes.get(&id)
            && (node.lookups, node.children, node.pins) == (0, 0, 0)
        {
            let (inner, parent) = (node.inner, node.parent);
            self.idle.remove(&node.last_use);
            self.asleep.remove(&(node.number, id));
            self.nodes.remove(&id);
            self.close(files, inner);
            self.node(parent).children -= 1;
            id = parent;
        }
    }

    fn close(&mut self, files: &impl Files, inner: Option<u64>) {
        if let Some(inner) = inner {
            self.awake.remove(&inner);
            files.forget(ourselves(), inner, 1);
        }
    }

    fn pin(&mut self, id: u64) {
        let node = self.node(id);
        node.pins += 1;
        let last_use = node.last_use;
        self.idle.remove(&last_use);
    }

    fn unpin(&mut self, files: &impl Files, id: u64) {
        let node = self.node(id);
        node.pins -= 1;
        if node.pins == 0 {
            self.make_idle(id);
            self.retire(files, id);
        }
    }

    fn make_idle(&mut self, id: u64) {
        let now = self.tick();
        self.node(id).last_use = now;
        self.idle.insert(now, id);
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    fn node(&mut self, id: u64) -> &mut Node {
        (self.nodes.get_mut(&id)).expect("a node outlives its pins and its children")
    }
}

/// Lookups and forgets are made with the server's own credentials, whoever asks.
fn ourselves() -> Context {
    Context {
        uid: 0.into(),
        gid: 0.into(),
        pid: 0,
    }
}
