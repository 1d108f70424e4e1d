//! Turns one guest's guest samples into named frames.

use std::cell::RefCell;
use std::collections::HashMap;
use std::os::unix::net::UnixStream;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use nix::unistd::Pid;
use vpmu_guest::files::File;
use vpmu_guest::{Details, GuestSample, KernelFrame, Mapping, Task};
use vpmu_profile::recording::{FrameId, Object, ObjectId};
use vpmu_profile::symbols::{Binary, Contents};
use vpmu_profile::{Layer, State};

use super::frames::{Code, Framer, Owner, Space, marker};
use super::guest_files::GuestFiles;
use super::perf_map::PerfMaps;
use super::unwind::Cursor;
use super::{KERNEL, Out, UNKNOWN};
use crate::threads;

const MOST_SPACES: usize = 256;
/// Ends a guest-kernel sample whose interrupt came so late that the kernel had already returned.
const LEFT_THE_KERNEL: &str = "[left the kernel]";

/// What a vCPU was running. Frames are innermost first.
#[derive(Default)]
pub(super) struct Scene {
    pub(super) task: Option<Task>,
    pub(super) thread: Option<String>,
    /// The guest's state, if the VMM was running its code for it.
    pub(super) followed: Option<State>,
    kernel: Vec<FrameId>,
    user: Vec<FrameId>,
}

impl Scene {
    /// Appends the frames as they were at an overflow in `state`. Its interrupt may have come
    /// after the guest changed rings.
    pub(super) fn add_frames(&self, out: &mut Out, state: State, frames: &mut Vec<FrameId>) {
        match state {
            State::GuestUser => {}
            State::GuestKernel if self.kernel.is_empty() && !self.user.is_empty() => {
                frames.push(marker(out, Layer::GuestKernel, Some(LEFT_THE_KERNEL)));
            }
            _ => frames.extend(&self.kernel),
        }
        frames.extend(&self.user);
    }
}

/// Where a guest's code can be found.
pub(super) struct Origin {
    pub(super) folders: Vec<PathBuf>,
    /// The file that it was booted from.
    pub(super) kernel: PathBuf,
    pub(super) vmm: Pid,
    pub(super) files: Option<UnixStream>,
}

/// The same, in use.
struct Sources {
    folders: Vec<PathBuf>,
    vmm: Pid,
    files: Option<GuestFiles>,
    perf_maps: RefCell<PerfMaps>,
}

/// The code of one of the guest's processes, at the time of a sample.
struct ProcessCode<'a> {
    sources: &'a Sources,
    pid: u32,
    time: u64,
}

impl Code for ProcessCode<'_> {
    fn places(&self, path: &str) -> Vec<PathBuf> {
        places(&self.sources.folders, path)
    }

    fn open(&self, mapping: &Mapping, path: &str) -> Vec<Box<dyn Contents>> {
        let (mut found, is_mapped) = (Vec::<Box<dyn Contents>>::new(), path == mapping.path);
        if is_mapped {
            let deleted =
                threads::deleted_files(self.sources.vmm, path.rsplit('/').next().unwrap_or(path));
            let deleted = deleted.filter_map(|link| vpmu_base::elf::open(&link));
            found.extend(deleted.map(|file| Box::new(file.into_inner()) as _));
        }
        if let Some(files) = &self.sources.files {
            let (pid, address) = (self.pid, mapping.start);
            let mapped = is_mapped.then(|| files.in_memory(File::Mapped { pid, address }));
            found.extend(
                mapped
                    .flatten()
                    .or_else(|| files.in_memory(File::Path(path.into()))),
            );
            // A file system may be mounted anywhere too.
            let tails = places(&["/".into()], path).into_iter();
            found.extend(files.on_disks(&Vec::from_iter(
                tails.map(|tail| tail.to_string_lossy().into()),
            )));
        }
        found
    }

    fn generated(&self, address: u64) -> Option<String> {
        let files = self.sources.files.as_ref()?;
        let read = |offset, length| files.read(&File::PerfMap(self.pid), offset, length);
        (self.sources.perf_maps.borrow_mut()).name((self.pid, address, self.time), read)
    }
}

/// A guest without processes is the file that it was booted from.
impl Code for PathBuf {
    fn places(&self, _: &str) -> Vec<PathBuf> {
        vec![self.clone()]
    }
}

pub(super) struct Guest {
    sources: Sources,
    kernel_file: PathBuf,
    /// Known once the VMM has found Linux.
    kernel: Option<ObjectId>,
    /// The kernel's file at the addresses that it was linked for, if it is an ELF.
    bare: Option<Option<Space>>,
    spaces: HashMap<u32, Space>,
}

impl Guest {
    pub(super) fn new(origin: Origin) -> Self {
        Self {
            sources: Sources {
                folders: origin.folders,
                vmm: origin.vmm,
                files: origin.files.and_then(GuestFiles::new),
                perf_maps: RefCell::default(),
            },
            kernel_file: origin.kernel,
            kernel: None,
            bare: None,
            spaces: HashMap::new(),
        }
    }

    pub(super) fn runs_linux(&mut self, out: &mut Out, framer: &mut Framer, build_id: Vec<u8>) {
        let object = Object {
            layer: Layer::GuestKernel,
            path: KERNEL.into(),
            id: build_id,
        };
        // Its own tables name it. This is so that the user hears of a vmlinux that is not its.
        framer.store.find(&object, &[]);
        self.kernel = Some(out.object(&object));
    }

    pub(super) fn scene(
        &mut self,
        out: &mut Out,
        framer: &mut Framer,
        time: u64,
        snapshot: GuestSample,
        details: Details,
    ) -> Scene {
        let state = if snapshot.in_kernel {
            State::GuestKernel
        } else {
            State::GuestUser
        };
        let mut scene = Scene {
            followed: snapshot.was_followed.then_some(state),
            kernel: (snapshot.kernel.iter())
                .map(|frame| self.kernel_frame(out, frame))
                .collect(),
            ..Default::default()
        };
        if let Some(stack) = &snapshot.stack {
            let is_all_there_is = snapshot.task.is_none() && snapshot.kernel.is_empty();
            let space = match (snapshot.mappings, &snapshot.task) {
                (Some(mappings), Some(task)) => {
                    Some(space_of(&mut self.spaces, task.pid, mappings))
                }
                _ if self.kernel.is_some() && !snapshot.in_kernel => None,
                _ if is_all_there_is => self
                    .bare
                    .get_or_insert_with(|| linked_space(&self.kernel_file))
                    .as_ref(),
                _ => None,
            };
            let (layer, frames) = match is_all_there_is && snapshot.in_kernel {
                true => (Layer::GuestKernel, &mut scene.kernel),
                false => (Layer::GuestUser, &mut scene.user),
            };
            let process = ProcessCode {
                sources: &self.sources,
                pid: snapshot.task.as_ref().map_or(0, |task| task.pid),
                time,
            };
            let code: &dyn Code = if is_all_there_is {
                &self.kernel_file
            } else {
                &process
            };
            let cursor = Cursor::new(stack, details.registers.as_ref());
            framer.add_frames(out, &Owner { layer, space, code }, cursor, frames);
        }
        (scene.task, scene.thread) = (snapshot.task, details.thread);
        scene
    }

    /// What the user should know of its samples.
    pub(super) fn take_lack(&self) -> Option<String> {
        self.sources
            .perf_maps
            .borrow_mut()
            .lack
            .take()
            .map(String::from)
    }

    /// What a guest without processes is called.
    pub(super) fn name(&self) -> &str {
        let name = self.kernel_file.file_name().and_then(|name| name.to_str());
        let is_bare = self.kernel.is_none() && matches!(self.bare, Some(Some(_)));
        name.filter(|_| is_bare).unwrap_or(UNKNOWN)
    }

    fn kernel_frame(&self, out: &mut Out, frame: &KernelFrame) -> FrameId {
        let object = match (&frame.module, self.kernel) {
            (Some(module), _) => out.object(&Object {
                layer: Layer::GuestKernel,
                path: format!("[{module}]"),
                id: Vec::new(),
            }),
            (None, Some(kernel)) if frame.name.is_some() => kernel,
            _ => return marker(out, Layer::GuestKernel, None),
        };
        out.frame(object, frame.offset, frame.name.as_deref())
    }
}

fn space_of(spaces: &mut HashMap<u32, Space>, pid: u32, mappings: Arc<[Mapping]>) -> &Space {
    if spaces.len() >= MOST_SPACES {
        spaces.clear();
    }
    let space = spaces
        .entry(pid)
        .or_insert_with(|| Space::new(mappings.clone()));
    if !Arc::ptr_eq(&space.mappings, &mappings) {
        *space = Space::new(mappings);
    }
    space
}

fn linked_space(file: &Path) -> Option<Space> {
    let binary = Binary::open(file)?;
    let text = binary.text()?;
    Some(Space::new(Arc::new([Mapping {
        start: binary.base_address(),
        end: text.end,
        base: binary.base_address(),
        path: file.to_string_lossy().into_owned(),
        id: binary.id().into(),
        image: Arc::default(),
    }])))
}

/// The guest may have mounted a shared folder anywhere, so each tail of the path is tried in each.
/// Only a file of the right build is ever used.
pub(crate) fn places(folders: &[PathBuf], path: &str) -> Vec<PathBuf> {
    const LONGEST_MOUNT_POINT: usize = 32;
    let names = Path::new(path).components();
    let names: Vec<_> = names
        .filter(|name| matches!(name, Component::Normal(_)))
        .collect();
    let tails = (0..names.len().min(LONGEST_MOUNT_POINT))
        .map(|skipped| PathBuf::from_iter(&names[skipped..]));
    tails
        .flat_map(|tail| folders.iter().map(move |folder| folder.join(&tail)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guests_path_stays_within_the_shared_folders() {
        let found = places(&["/share".into()], "/mnt/../../bin/x");
        assert_eq!(
            found,
            ["/share/mnt/bin/x", "/share/bin/x", "/share/x"].map(PathBuf::from)
        );
    }
}
