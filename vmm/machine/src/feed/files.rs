//! Answers a profiler's queries for the files that only the guest has.

use std::io::BufReader;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};

use vpmu_guest::Inspector;
use vpmu_guest::files::{self, File, Part, Query, Reply};
use vpmu_lease::Introspect;

use crate::board::Board;
use crate::sync::lock;

/// A machine's side of [`vpmu_guest::files`].
pub struct GuestFiles {
    pub(crate) board: Weak<Board>,
    pub(crate) inspector: Arc<Inspector>,
}

impl GuestFiles {
    /// Answers until the profiler hangs up.
    pub fn serve(self, profiler: &UnixStream) {
        let mut queries = BufReader::new(profiler);
        while let Ok(query) = files::receive(&mut queries)
            && files::send(profiler, &self.read(&query)).is_ok()
        {}
    }

    fn read(&self, query: &Query) -> Reply {
        let board = (self.board.upgrade()).filter(|it| it.pmu.introspect() == Introspect::Full)?;
        let File::Disk(index) = query.file else {
            return self.inspector.read_file(&board.memory, query);
        };
        let disk = lock(board.disks.get(index as usize)?).disk.clone();
        let mut bytes = vec![0; query.length_within(disk.size)];
        disk.read_exact_at(&mut bytes, query.offset).ok()?;
        Some(Part {
            identity: 0,
            size: disk.size,
            bytes,
        })
    }
}
