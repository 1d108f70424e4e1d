//! Lines and inlined functions, from files that the real toolchain has made, wherever they are put.

use std::fs::{self, File};
use std::process::Command;
use std::sync::Arc;

use proptest::prelude::*;
use vpmu_profile::recording::Object;
use vpmu_profile::symbols::{Binary, GoFrame, Head, Store};
use vpmu_profile::{Format, Layer, Profile, State};

use crate::symbols::Workshop;
use crate::{Recorder, has_line, read, run, seeded};

/// The multiplication is on line 3.
const SOURCE: &str = "cat > a.c <<'END'
static inline __attribute__((always_inline)) long scale(long x)
{
    __asm__ volatile(\"hot: imul $77, %0, %0\" : \"+r\"(x));
    return x;
}
static __attribute__((noinline)) long total(long x) { return scale(x) + 1; }
int main(int count, char **words) { return total(count + !words); }
END
build() { gcc -O1 -g a.c -o a \"$@\"; nm a | sed -n 's/ t hot$//p' > address; }
split() { objcopy --only-keep-debug a $1; strip a; }
";
const LINES: [(&str, u32); 2] = [("total", 6), ("scale", 3)];

fn workshop(script: &str) -> Workshop {
    Workshop::new(&format!("{SOURCE}{script}"))
}

/// The program `a`, and its hot address.
fn program(workshop: &Workshop) -> (Object, u64) {
    let (path, address) = (
        workshop.path("a"),
        fs::read_to_string(workshop.path("address")).unwrap(),
    );
    let head = Head::read(&path).unwrap();
    let object = Object {
        layer: Layer::GuestUser,
        path: path.to_str().unwrap().into(),
        id: head.id().into(),
    };
    (
        object,
        u64::from_str_radix(address.trim(), 16).unwrap() - head.lowest(),
    )
}

fn found(workshop: &Workshop) -> (Arc<Binary>, u64) {
    let (object, address) = program(workshop);
    (
        Store::new(None)
            .unwrap()
            .find(&object, &[workshop.path("a")])
            .unwrap(),
        address,
    )
}

#[test]
fn debug_information_is_found_wherever_it_is_put() {
    for script in [
        "build",
        "build -gdwarf-4 -no-pie",
        "build -gz=zlib",
        "build; objcopy --compress-debug-sections=zlib-gnu a",
        "build; objcopy --compress-debug-sections=zstd a",
        "build; split a.dbg; objcopy --add-gnu-debuglink=a.dbg a",
        "build -Wl,--build-id=none; mkdir .debug; split .debug/x; objcopy --add-gnu-debuglink=.debug/x a",
        "build; cp a b; dwz -m dir/common a b",
    ] {
        let (binary, address) = found(&workshop(script));
        let lines = binary.lines(address);
        let places = lines
            .iter()
            .map(|line| (line.function.as_deref().unwrap_or("?"), line.number));
        assert_eq!(Vec::from_iter(places), LINES, "{script}");
        assert!(
            lines[1].file.as_ref().unwrap().ends_with("/a.c"),
            "{script}"
        );
    }
}

#[test]
fn a_linked_file_of_another_build_is_not_used() {
    for id in ["sha1", "none"] {
        let other = "echo 'int more;' >> a.c; gcc -g a.c -o x -Wl,--build-id";
        let script = format!(
            "build -Wl,--build-id={id}; split x; objcopy --add-gnu-debuglink=x a; {other}={id}"
        );
        let (binary, address) = found(&workshop(&script));
        assert_eq!(
            (binary.name(address), binary.lines(address)),
            (None, vec![])
        );
    }
}

#[test]
fn mini_debug_info_names_a_stripped_file() {
    let script = "build; split mini; objcopy -S --keep-symbol=total mini; xz mini
                  objcopy --add-section .gnu_debugdata=mini.xz a";
    let (binary, address) = found(&workshop(script));
    assert_eq!(binary.name(address).unwrap(), "total");
}

#[test]
fn a_stripped_go_program_has_names_lines_and_frames() {
    let workshop = Workshop::new(
        "printf 'package main\\n//go:noinline\\nfunc leaf() {}\\nfunc main() { leaf() }' > a.go
         export GOCACHE=${GOCACHE:-$PWD/cache}; go build -o a a.go
         nm a | sed -n 's/ T main.leaf$//p' > address; strip a",
    );
    let (binary, address) = found(&workshop);
    assert_eq!(binary.name(address).unwrap(), "main.leaf");
    assert_eq!(binary.go_frame(address), Some(GoFrame::Size(0)));
    let line = &binary.lines(address)[0];
    assert!(
        line.number == 3 && line.file.as_ref().unwrap().ends_with("/a.go"),
        "{line:?}"
    );
}

/// Its recorder knew neither names nor lines.
fn profile(workshop: &Workshop) -> Profile {
    let ((object, address), mut recorder) = (program(workshop), Recorder::new());
    let (source, object) = (recorder.source(Some("web")), recorder.0.object(&object));
    let mut frames = vec![recorder.0.frame(object, address, None)];
    recorder.samples(9, source, State::GuestUser, "a", &frames);
    frames.extend(recorder.frames(Layer::GuestKernel, "[kernel]", &["asm_exc_nmi"]));
    recorder.samples(1, source, State::GuestKernel, "a", &frames);
    let (mut profile, mut store) = (read(&recorder.finish()), Store::new(None).unwrap());
    profile.symbolize(&mut store);
    profile.locate_files(&store);
    profile
}

#[test]
fn perf_annotate_and_pprof_list_show_the_hot_line() {
    for script in ["build", "build -no-pie"] {
        let workshop = workshop(script);
        let tool = |format, command: &str| {
            profile(&workshop)
                .export(format, File::create(workshop.path("out")).unwrap())
                .unwrap();
            run(Command::new("sh")
                .args(["-c", command])
                .env("HOME", workshop.path(""))
                .current_dir(workshop.path("")))
            .0
        };
        let annotated = tool(Format::Perf, "perf annotate --stdio -l -i out");
        assert!(
            has_line(&annotated, &["100.00", "imul", "a.c:3"]),
            "{annotated}"
        );
        let script = tool(Format::Perf, "perf script -F comm,tid,time,ip,sym -i out");
        for words in [
            &["a", "7", "0.090000:"][..],
            &["asm_exc_nmi"],
            &["total"],
            &["[vm:web]"],
        ] {
            assert!(has_line(&script, words), "{words:?} in {script}");
        }
        let listed = tool(Format::Pprof, "go tool pprof -list scale out");
        assert!(has_line(&listed, &["9", "10", "3:", "imul"]), "{listed}");
        let top = tool(Format::Pprof, "go tool pprof -top -tagfocus thread=a out");
        assert!(has_line(&top, &["9", "scale", "(inline)"]), "{top}");
    }
}

/// The start of a unit, and the abbreviations for a unit, a function and an inlined call.
const HAND_MADE: &str = "cat > h.s <<'END'
    .text
code: .skip 16
    .section .debug_abbrev
    .byte 1, 0x11, 1, 0x11, 1, 0x12, 6, 0x10, 0x17, 0, 0
    .byte 2, 0x2e, 1, 0x11, 1, 0x12, 6, 0, 0
    .byte 3, 0x1d, 1, 0, 0
    .byte 0
    .macro unit size function
    .long 37 + \\size
    .short 4
    .long 0
    .byte 8, 1
    .quad code
    .long 16, 0
    .byte 2
    .quad \\function
    .long 16
    .endm
    .section .debug_line
    .long 2f - 1f
1:  .short 2
    .long 7
    .byte 1, 1, 0, 1, 1, 0, 0
    .fill 1000000, 1, 2
2:
    .section .debug_info
END
made() { echo \"$1\" | tr '|' '\\n' >> h.s; gcc -nostdlib -shared h.s -o a; nm a | sed -n 's/ t code$//p' > address; }
";

#[test]
fn hostile_dwarf_is_given_up_on() {
    for units in [
        // Calls that are inlined a million deep, and 20,000 units that each run a million opcodes.
        "unit 1000000 code|.fill 1000000, 1, 3",
        ".rept 20000|unit 0 8|.endr",
    ] {
        let workshop = Workshop::new(&format!("{HAND_MADE}made '{units}'"));
        let caveats = profile(&workshop).caveats();
        assert!(
            caveats.iter().any(|note| note.contains("takes too long")),
            "{units}: {caveats:?}"
        );
    }
}

#[test]
fn a_section_that_unpacks_to_far_more_is_not_read() {
    let script = "build; head -c 100000000 /dev/zero > zeros
                  objcopy --update-section .debug_info=zeros a; objcopy --compress-debug-sections=zlib a";
    let (binary, _) = found(&workshop(script));
    assert!(format!("{binary:?}").contains("dwarf: None"));
}

#[test]
fn damaged_dwarf_gives_few_lines_or_none() {
    let workshop = workshop("build");
    let (image, (_, address)) = (fs::read(workshop.path("a")).unwrap(), program(&workshop));
    // The debug sections come after the loaded ones.
    let place = 0x3000..image.len();
    proptest!(seeded(), |(damage in prop::collection::vec((place, any::<u8>()), 1..30))| {
        let mut image = image.clone();
        damage.into_iter().for_each(|(at, byte)| image[at] = byte);
        prop_assert!(Binary::from_bytes(&image).unwrap().lines(address).len() <= 32);
    });
}
