//! A guest that knows many more files than the server has descriptors.

use std::ffi::CString;
use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;
use virtiofsd::fuse::ROOT_ID;
use virtiofsd::passthrough::{Config, PassthroughFs};

use super::*;
use crate::guard::{Guard, Rules};

const DESCRIPTORS: u64 = 16;

struct Fixture {
    export: TempDir,
    nodes: Nodes<Guard<PassthroughFs>>,
}

impl Fixture {
    fn new() -> Self {
        let export = TempDir::new().unwrap();
        for folder in ["a/b", "crowd", "proc/1"] {
            fs::create_dir_all(export.path().join(folder)).unwrap();
        }
        fs::write(export.path().join("a/b/file"), "four").unwrap();
        for index in 0..4 * DESCRIPTORS {
            fs::write(export.path().join(format!("crowd/{index}")), "").unwrap();
        }
        let config = Config {
            root_dir: export.path().to_str().unwrap().into(),
            guest_fd_limit: DESCRIPTORS,
            ..Config::default()
        };
        let rules = Rules {
            whole_host: true,
            impersonate: false,
            writable: true,
        };
        let guard = Guard::new(PassthroughFs::new(config).unwrap(), rules);
        let nodes = Nodes::new(guard, DESCRIPTORS);
        nodes.init(FsOptions::empty()).unwrap();
        Self { export, nodes }
    }

    fn path(&self, path: &str) -> PathBuf {
        self.export.path().join(path)
    }

    fn node(&self, path: &str) -> u64 {
        path.split('/').fold(ROOT_ID, |parent, name| {
            let name = CString::new(name).unwrap();
            self.nodes.lookup(ctx(), parent, &name).unwrap().inode
        })
    }

    /// Puts every other idle node to sleep.
    fn crowd(&self) -> Vec<u64> {
        (0..4 * DESCRIPTORS)
            .map(|index| self.node(&format!("crowd/{index}")))
            .collect()
    }

    fn size(&self, node: u64) -> std::result::Result<u64, Option<i32>> {
        let attributes = self.nodes.getattr(ctx(), node, None);
        (attributes.map(|(attr, _)| attr.size)).map_err(|error| error.raw_os_error())
    }
}

fn ctx() -> Context {
    Context {
        uid: 0.into(),
        gid: 0.into(),
        pid: 1,
    }
}

#[test]
fn a_file_keeps_its_id_under_every_name() {
    let fixture = Fixture::new();
    fs::hard_link(fixture.path("a/b/file"), fixture.path("link")).unwrap();
    let (file, crowd) = (fixture.node("a/b/file"), fixture.crowd());
    assert_eq!(fixture.size(file), Ok(4));
    assert_eq!(fixture.crowd(), crowd);
    assert_eq!(fixture.node("link"), file);
}

#[test]
fn a_node_outlives_its_forgotten_folder_until_it_is_forgotten_too() {
    let fixture = Fixture::new();
    let (folder, file) = (fixture.node("a/b"), fixture.node("a/b/file"));
    fixture.nodes.forget(ctx(), folder, 2);
    fixture.crowd();
    assert_eq!(fixture.size(file), Ok(4));
    fixture.nodes.forget(ctx(), file, 1);
    assert_eq!(
        [folder, file].map(|id| fixture.size(id)),
        [Err(Some(libc::EBADF)); 2]
    );
}

#[test]
fn a_tree_may_be_deeper_than_there_are_descriptors() {
    let fixture = Fixture::new();
    let path = ["deep"; 3 * DESCRIPTORS as usize].join("/");
    fs::create_dir_all(fixture.path(&path)).unwrap();
    let deepest = fixture.node(&path);
    fixture.crowd();
    assert!(fixture.size(deepest).is_ok());
}

#[test]
fn sleepers_follow_the_guests_renames() {
    let fixture = Fixture::new();
    let (a, file) = (fixture.node("a"), fixture.node("a/b/file"));
    for (from, to, flags) in [(a, c"c", 0), (ROOT_ID, c"a", libc::RENAME_EXCHANGE)] {
        fixture.crowd();
        let name = if from == a { c"b" } else { c"c" };
        (fixture.nodes.rename(ctx(), from, name, ROOT_ID, to, flags)).unwrap();
        fixture.crowd();
        assert_eq!(fixture.size(file), Ok(4));
        assert!(fixture.size(a).is_ok());
    }
}

#[test]
fn a_sleeper_that_the_host_replaced_is_stale() {
    let fixture = Fixture::new();
    let file = fixture.node("a/b/file");
    fixture.crowd();
    fs::write(fixture.path("new"), "another").unwrap();
    fs::rename(fixture.path("new"), fixture.path("a/b/file")).unwrap();
    assert_eq!(fixture.size(file), Err(Some(libc::ESTALE)));
    assert_eq!(fixture.size(fixture.node("a/b/file")), Ok(7));
}

#[test]
fn an_open_file_needs_no_name() {
    let fixture = Fixture::new();
    let file = fixture.node("a/b/file");
    fixture.nodes.open(ctx(), file, false, 0).unwrap();
    fs::remove_file(fixture.path("a/b/file")).unwrap();
    fixture.crowd();
    assert_eq!(fixture.size(file), Ok(4));
}

#[test]
fn only_open_files_run_out_and_closing_them_mends_it() {
    let fixture = Fixture::new();
    let (nodes, crowd) = (&fixture.nodes, fixture.crowd());
    let open = |&node: &u64| Some((node, nodes.open(ctx(), node, false, 0).ok()?.0?));
    let handles: Vec<_> = crowd.iter().map_while(open).collect();
    assert_eq!(handles.len() as u64, DESCRIPTORS / 2 - 1);
    assert!(nodes.ran_out.is_completed());
    for (node, handle) in handles {
        (nodes.release(ctx(), node, 0, handle, false, false, None)).unwrap();
    }
    assert_eq!(fixture.crowd(), crowd);
}

#[test]
fn proc_is_still_empty_when_it_wakes() {
    let fixture = Fixture::new();
    let proc = fixture.node("proc");
    fixture.crowd();
    assert!(fixture.nodes.lookup(ctx(), proc, c"1").is_err());
}
