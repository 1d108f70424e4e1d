//! Requests that only a hostile kernel would send, put to the guard with no confinement behind it.

use std::ffi::CString;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use tempfile::TempDir;
use virtiofsd::filesystem::DirectoryIterator;
use virtiofsd::passthrough::{Config, PassthroughFs};

use super::*;

/// A scratch folder holding `secret` and the exported folder, `export`.
struct Fixture {
    outside: TempDir,
    guard: Guard<PassthroughFs>,
}

impl Fixture {
    fn new(whole_host: bool) -> Self {
        let outside = TempDir::new().unwrap();
        let export = outside.path().join("export");
        fs::create_dir_all(export.join("proc/1")).unwrap();
        fs::write(export.join("file"), "").unwrap();
        fs::write(outside.path().join("secret"), "").unwrap();
        symlink("..", export.join("up")).unwrap();
        symlink("../secret", export.join("to-secret")).unwrap();

        let config = Config {
            root_dir: export.to_str().unwrap().into(),
            ..Config::default()
        };
        let rules = Rules {
            whole_host,
            impersonate: false,
            writable: true,
        };
        let guard = Guard::new(PassthroughFs::new(config).unwrap(), rules);
        guard.init(FsOptions::empty()).unwrap();
        Self { outside, guard }
    }

    fn node(&self, name: &CStr) -> u64 {
        self.guard.lookup(ctx(), ROOT_ID, name).unwrap().inode
    }

    fn mode(&self, path: &str) -> u32 {
        let metadata = self.outside.path().join(path).metadata().unwrap();
        metadata.permissions().mode() & 0o7777
    }

    fn chmod(&self, name: &CStr, mode: u32) -> Result<(Attr, Duration)> {
        let attr = SetattrIn {
            mode,
            ..SetattrIn::default()
        };
        self.guard
            .setattr(ctx(), self.node(name), attr, None, SetattrValid::MODE)
    }

    /// Sends every request that takes a name, and expects each to fail.
    fn assert_unreachable(&self, parent: u64, name: &CStr) {
        let (guard, ext) = (&self.guard, Extensions::default);
        let file = self.node(c"file");
        let succeeded = [
            guard.lookup(ctx(), parent, name).is_ok(),
            guard
                .create(ctx(), parent, name, 0o600, false, 0, 0, ext())
                .is_ok(),
            guard
                .mknod(ctx(), parent, name, libc::S_IFIFO, 0, 0, ext())
                .is_ok(),
            guard.mkdir(ctx(), parent, name, 0o700, 0, ext()).is_ok(),
            guard.symlink(ctx(), c"x", parent, name, ext()).is_ok(),
            guard.link(ctx(), file, parent, name).is_ok(),
            guard
                .rename(ctx(), ROOT_ID, c"file", parent, name, 0)
                .is_ok(),
            guard
                .rename(ctx(), parent, name, ROOT_ID, c"loot", 0)
                .is_ok(),
            guard.unlink(ctx(), parent, name).is_ok(),
            guard.rmdir(ctx(), parent, name).is_ok(),
        ];
        assert_eq!(succeeded, [false; 10], "{name:?}");
        assert_eq!(self.outside.path().read_dir().unwrap().count(), 2);
    }
}

fn ctx() -> Context {
    Context {
        uid: 4321.into(),
        gid: 4321.into(),
        pid: 1,
    }
}

#[test]
fn no_name_leads_out() {
    let fixture = Fixture::new(false);
    let absolute = CString::new(format!("{}/new", fixture.outside.path().display())).unwrap();
    for name in [c"..", c"../secret", c"../new", c"up/secret", &absolute] {
        fixture.assert_unreachable(ROOT_ID, name);
    }
}

#[test]
fn no_symbolic_link_leads_out() {
    let fixture = Fixture::new(false);
    fixture.assert_unreachable(fixture.node(c"up"), c"secret");
    fixture.assert_unreachable(fixture.node(c"up"), c"new");

    let link = fixture.node(c"to-secret");
    assert!(fixture.guard.open(ctx(), link, false, 0).is_err());
    let before = fixture.mode("secret");
    let _ = fixture.chmod(c"to-secret", 0o123);
    assert_eq!(fixture.mode("secret"), before);
}

#[test]
fn device_nodes_are_refused_and_fifos_never_opened() {
    let guard = &Fixture::new(false).guard;
    let make = |kind| {
        guard.mknod(
            ctx(),
            ROOT_ID,
            c"node",
            kind | 0o600,
            0x103,
            0,
            Extensions::default(),
        )
    };
    assert!(make(libc::S_IFCHR).is_err());
    assert!(make(libc::S_IFBLK).is_err());
    let fifo = make(libc::S_IFIFO).unwrap().inode;
    assert!(guard.open(ctx(), fifo, false, libc::O_RDWR as u32).is_err());
}

#[test]
fn only_folders_get_set_id_bits() {
    let fixture = Fixture::new(false);
    let ext = Extensions::default();
    fixture
        .guard
        .create(ctx(), ROOT_ID, c"new", 0o6700, false, 0, 0, ext)
        .unwrap();
    fixture.chmod(c"file", 0o6755).unwrap();
    fixture.chmod(c"proc", 0o2755).unwrap();
    assert_eq!(fixture.mode("export/new"), 0o700);
    assert_eq!(fixture.mode("export/file"), 0o755);
    assert_eq!(fixture.mode("export/proc"), 0o2755);
}

#[test]
fn proc_is_empty_only_when_the_whole_host_is_exported() {
    for whole_host in [false, true] {
        let fixture = Fixture::new(whole_host);
        let (guard, proc) = (&fixture.guard, fixture.node(c"proc"));
        assert_eq!(guard.lookup(ctx(), proc, c"1").is_err(), whole_host);

        let handle = guard.opendir(ctx(), proc, 0).unwrap().0.unwrap();
        let mut entries = guard.readdir(ctx(), proc, handle, 4096, 0).unwrap();
        assert_eq!(entries.next().is_none(), whole_host);

        let reopened = guard.create(
            ctx(),
            ROOT_ID,
            c"proc",
            0,
            false,
            0,
            0,
            Extensions::default(),
        );
        assert_eq!(reopened.is_err(), whole_host);
    }
}
