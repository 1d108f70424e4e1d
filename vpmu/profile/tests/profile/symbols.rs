//! Symbols from files that the real toolchain has made.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use proptest::prelude::*;
use tempfile::TempDir;
use vpmu_profile::recording::Object;
use vpmu_profile::symbols::{Binary, Head, Store, build_id_in_notes};
use vpmu_profile::{Format, Layer, State};

use crate::{Recorder, example, export, read, run, seeded};

/// Four stretches of 16 bytes, from the start of `.text`.
const PROGRAM: &str = "
    .text
    .globl __first, first
    .type first, @function
    .type __first, @function
__first:
first:
    .cfi_startproc
    .skip 8
inner:
    .skip 8
    .cfi_endproc
    .size first, 16
    .size __first, 16
hidden:
    .skip 16
    .size hidden, 16
    .skip 16
label:
    .skip 16
";
const NAMES: [Option<&str>; 5] = [Some("first"), Some("hidden"), None, Some("label"), None];

/// A scratch folder that has `p.s`, and in which `link` makes a library of it.
pub(crate) struct Workshop(TempDir);

impl Workshop {
    pub(crate) fn new(script: &str) -> Self {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("p.s"), PROGRAM).unwrap();
        let script =
            format!("link() {{ gcc -nostdlib -shared p.s \"$@\"; }}; mkdir -p dir/sub; {script}");
        run(Command::new("sh")
            .args(["-ec", &script])
            .current_dir(&folder));
        Self(folder)
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn store(&self) -> Store {
        Store::new(Some(&self.path("dir"))).unwrap()
    }

    /// As a recorder would describe the file, had a guest run it as `path`.
    fn object(&self, name: &str, path: &str) -> Object {
        let head = Head::parse(&fs::read(self.path(name)).unwrap()).unwrap();
        Object {
            layer: Layer::GuestUser,
            path: path.into(),
            id: head.id().into(),
        }
    }
}

fn text_offset(binary: &Binary) -> u64 {
    binary.text().unwrap().start - binary.base_address()
}

#[track_caller]
fn assert_names(binary: &Binary, expected: [Option<&str>; 5]) {
    let names = [0, 1, 2, 3, 4].map(|stretch| binary.name(text_offset(binary) + 16 * stretch + 15));
    assert_eq!(names.each_ref().map(Option::as_deref), expected);
}

#[test]
fn names_keep_to_their_own_code() {
    let workshop = Workshop::new(
        "link -o 64; link -m32 -o 32; link -s -o stripped; gcc -nostdlib -static -e first p.s -o fixed",
    );
    let open = |name| Binary::open(&workshop.path(name)).unwrap();
    for name in ["64", "32", "fixed"] {
        assert_names(&open(name), NAMES);
        assert_eq!(open(name).is_64_bit(), name != "32");
        assert_eq!(open(name).id(), workshop.object(name, "").id);
    }
    assert_eq!(open("fixed").base_address(), 0x40_0000);
    assert_names(&open("stripped"), [Some("first"), None, None, None, None]);
}

#[test]
fn a_stripped_file_and_its_debug_file_make_one() {
    let workshop = Workshop::new(
        "link -o full; strip -o lib full; objcopy --only-keep-debug full dir/sub/any",
    );
    let mut store = workshop.store();
    let binary = store
        .find(&workshop.object("lib", "/lib"), &[workshop.path("lib")])
        .unwrap();
    assert_names(&binary, NAMES);
    for (addresses, bytes) in [binary.eh_frame().unwrap(), binary.eh_frame_hdr().unwrap()] {
        assert_eq!(addresses.end - addresses.start, bytes.len() as u64);
    }
}

#[test]
fn another_build_is_never_used_and_is_reported() {
    for (right, wrong) in [("0xaaaa", "0xbbbb"), ("none", "none -Wl,-soname,other")] {
        let workshop = Workshop::new(&format!(
            "link -Wl,--build-id={right} -o lib; link -Wl,--build-id={wrong} -o dir/sub/lib"
        ));
        let object = workshop.object("lib", "/usr/lib");
        let mut store = workshop.store();
        assert!(
            store
                .find(&object, &[workshop.path("dir/sub/lib")])
                .is_none()
        );
        assert_eq!(store.mismatches().len(), 1);

        // It is no mistake once the right build turns up, or if it belongs to another object.
        assert!(store.find(&object, &[workshop.path("lib")]).is_some());
        assert_eq!(store.mismatches(), [""; 0]);
        let mut store = workshop.store();
        assert!(store.find(&object, &[]).is_none());
        assert!(
            store
                .find(&workshop.object("dir/sub/lib", "/opt/lib"), &[])
                .is_some()
        );
        assert_eq!(store.mismatches(), [""; 0]);
    }
}

#[test]
fn a_stripped_copy_does_not_excuse_another_build() {
    let workshop = Workshop::new(
        "link -s -Wl,--build-id=0xaaaa -o lib; link -Wl,--build-id=0xbbbb -o dir/lib",
    );
    for (layer, mismatches) in [(Layer::GuestUser, 1), (Layer::HostUser, 0)] {
        let object = Object {
            layer,
            ..workshop.object("lib", "/lib")
        };
        let mut store = workshop.store();
        assert!(store.find(&object, &[workshop.path("lib")]).is_some());
        assert_eq!(store.mismatches().len(), mismatches);
    }
}

#[test]
fn a_kernel_is_known_by_notes_beyond_its_first_page() {
    let workshop = Workshop::new(
        "echo '.section .percpu,\"aw\"; .quad 1' >> p.s
        echo 'SECTIONS { . = 0xffffffff81000000; .text : { *(.text) } .notes : { *(.note*) }
            .eh_frame : { *(.eh_frame) } .percpu 0 : { *(.percpu) } }' > script
        gcc -nostdlib -static -T script -Wl,--build-id=0xaaaa p.s -o dir/vmlinux-6.1
        objcopy -O binary -j .notes dir/vmlinux-6.1 notes",
    );
    let id = build_id_in_notes(&fs::read(workshop.path("notes")).unwrap()).unwrap();
    let kernel = |id| Object {
        layer: Layer::GuestKernel,
        path: "[kernel]".into(),
        id,
    };
    let binary = workshop.store().find(&kernel(id), &[]).unwrap();
    assert_eq!(binary.base_address(), 0xffff_ffff_8100_0000);
    assert_names(&binary, NAMES);

    let mut store = workshop.store();
    read(&example()).symbolize(&mut store);
    let [message] = &store.mismatches()[..] else {
        panic!("{:?}", store.mismatches())
    };
    assert!(
        message.contains("vmlinux-6.1 is build aaaa, but the guest's kernel is build 0101"),
        "{message}"
    );
}

#[test]
fn a_profile_gets_the_names_that_it_lacks() {
    let workshop = Workshop::new("link -o dir/renamed");
    let start = text_offset(&Binary::open(&workshop.path("dir/renamed")).unwrap());
    let mut recorder = Recorder::new();
    let source = recorder.source(Some("web"));
    let object = recorder
        .0
        .object(&workshop.object("dir/renamed", "/lib/x.so"));
    let frames = [(0, Some("kept")), (16, None), (32, None)]
        .map(|(offset, name)| recorder.0.frame(object, start + offset, name));
    recorder.samples(1, source, State::GuestUser, "x", &frames);
    let mut profile = read(&recorder.finish());
    profile.symbolize(&mut workshop.store());
    assert_eq!(
        export(&profile, Format::Folded),
        "web;guest-user;x;kept;hidden;[x.so] 1\n"
    );
}

#[test]
fn pipes_loops_and_missing_folders_do_no_harm() {
    let workshop = Workshop::new("link -o lib; mkfifo dir/lib; ln -s .. dir/sub/up");
    assert!(
        workshop
            .store()
            .find(&workshop.object("lib", "/../lib"), &[])
            .is_none()
    );
    let error = Store::new(Some(&workshop.path("nowhere"))).err().unwrap();
    assert!(error.to_string().contains("nowhere"));
}

#[test]
fn the_base_comes_from_the_executable_segment_of_a_shared_page() {
    let mut page = fs::read(Workshop::new("link -o lib").path("lib")).unwrap()[..64].to_vec();
    page[56] = 2;
    // As lld lays a file out: flags, offset, address and size.
    for (flags, offset, address, size) in [(4, 0, 0x20_0000, 0x500), (5, 0x500, 0x20_1500, 0x3000)]
    {
        let header: [u64; 7] = [
            1 | flags << 32,
            offset,
            address,
            address,
            size,
            size,
            0x1000,
        ];
        page.extend(header.into_iter().flat_map(u64::to_le_bytes));
    }
    let head = Head::parse(&page).unwrap();
    assert_eq!(head.base(0x7001000, 0), Some(0x7000000));
    assert_eq!(head.base(0x7003000, 0x2000), Some(0x7000000));
    assert_eq!(head.base(0x7005000, 0x4000), None);
    assert_eq!(head.base(0, 0), None);
}

#[test]
fn damaged_files_never_panic() {
    let workshop = Workshop::new("link -Wl,-z,noseparate-code,-z,norelro -o lib");
    let whole = fs::read(workshop.path("lib")).unwrap();
    proptest!(seeded(), |(changes in prop::collection::vec((0..whole.len() / 8, any::<u64>()), 1..12))| {
        let mut image = whole.clone();
        for (word, value) in changes {
            image[word * 8..][..8].copy_from_slice(&(value >> (value % 64)).to_le_bytes());
        }
        let (head, binary) = (Head::parse(&image), Binary::from_bytes(&image));
        prop_assert_eq!(head.is_some(), binary.is_some());
        if let Some((head, binary)) = head.zip(binary) {
            prop_assert!(head.base(1 << 40, 0).is_none_or(|base| base <= 1 << 40));
            prop_assert!((0..0x400).filter_map(|address| binary.name(address)).all(|name| !name.is_empty()));
        }
    });
}
