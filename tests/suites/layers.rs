//! The modules of the machine and of the vPMU import one another in one direction only.

#![allow(clippy::unwrap_used, missing_docs)]

use std::fs;
use std::path::{Path, PathBuf};

/// The modules in the first column of the table in `lib.rs`, from the top down.
fn listed_modules(source: &Path) -> Vec<String> {
    let root = fs::read_to_string(source.join("lib.rs")).unwrap();
    let cells = (root.lines()).filter_map(|line| line.strip_prefix("//! | ")?.split('|').next());
    let names = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2));
    names.map(String::from).collect()
}

fn files_under(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => (entries.flat_map(|entry| files_under(entry.unwrap().path()))).collect(),
        Err(_) => vec![path],
    }
}

/// The first segment of each path that starts with `crate::`, outside comments.
fn imports(code: &str) -> Vec<String> {
    let code = String::from_iter(code.lines().flat_map(|line| line.split("//").take(1)));
    let paths = code
        .split("crate::")
        .skip(1)
        .flat_map(|rest| match rest.strip_prefix('{') {
            Some(group) => Vec::from_iter(group.split('}').next().unwrap().split(',')),
            None => vec![rest],
        });
    let is_end = |c: char| !c.is_alphanumeric() && c != '_';
    let names = paths.filter_map(|path| path.trim().split(is_end).next());
    names
        .filter(|name| !name.is_empty())
        .map(String::from)
        .collect()
}

#[test]
fn a_module_imports_only_those_listed_after_it() {
    for source in ["../vmm/machine/src", "../vpmu/kvm/src"].map(Path::new) {
        let modules = listed_modules(source);
        for file in files_under(source.into()) {
            let mut parts = file.strip_prefix(source).unwrap().iter();
            let module = Path::new(parts.next().unwrap()).file_stem().unwrap();
            if module == "lib" {
                continue;
            }
            let place = modules.iter().position(|listed| module == &listed[..]);
            let below = &modules[place.unwrap_or_else(|| panic!("lib.rs omits {file:?}"))..];
            for import in imports(&fs::read_to_string(&file).unwrap()) {
                assert!(below.contains(&import), "{file:?} imports {import}");
            }
        }
    }
}
