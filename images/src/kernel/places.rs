//! Where distributions keep a kernel and its modules, under a root folder.

use std::fs;
use std::path::{Path, PathBuf};

const MODULES: [&str; 2] = ["lib/modules", "usr/lib/modules"];

/// The images of one release. Arch, and Debian's packages since 7.0, have none by its name in `boot`.
pub(super) fn images(root: &Path, release: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let in_boot = root.join(format!("boot/vmlinuz-{release}"));
    let in_modules = MODULES.map(|folder| root.join(folder).join(release).join("vmlinuz"));
    (std::iter::once(in_boot).chain(in_modules)).filter(|image| image.exists())
}

/// The latest release that has an image.
pub(super) fn newest_release(root: &Path) -> Option<String> {
    let names = |folder| {
        let files = fs::read_dir(root.join(folder)).into_iter().flatten();
        (files.flatten()).filter_map(|file| file.file_name().into_string().ok())
    };
    let in_boot = names("boot").filter_map(|name| Some(name.strip_prefix("vmlinuz-")?.into()));
    let numbers = |release: &String| -> Vec<u32> {
        let words = release.split(|c: char| !c.is_ascii_digit());
        words.map_while(|word| word.parse().ok()).collect()
    };
    (MODULES.into_iter().flat_map(names).chain(in_boot))
        .filter(|release| images(root, release).next().is_some())
        .max_by_key(numbers)
}

/// The folder of modules for `image`: around it, beside it, or under one of the `roots`.
pub(super) fn modules(
    image: &Path,
    release: &str,
    roots: impl Iterator<Item = PathBuf>,
) -> Option<PathBuf> {
    let around = image
        .parent()
        .filter(|it| it.join("modules.builtin").exists());
    let around = around.filter(|folder| folder.ends_with(release));
    let beside = image.ancestors().nth(2).map(Path::to_owned);
    let others = (beside.into_iter().chain(roots))
        .flat_map(|root| MODULES.map(|folder| root.join(folder).join(release)));
    (around.map(Path::to_owned).into_iter().chain(others)).find(|folder| folder.is_dir())
}
