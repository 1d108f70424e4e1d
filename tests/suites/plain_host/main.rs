//! Guests on a KVM host without a PMU.

#![allow(clippy::unwrap_used)]

use std::fs::{self, File};
use std::process::ExitCode;

use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSegment};
use tallyvm_images::lab::Flavour;
use tallyvm_images::{Cache, Kernel, kmod};
use tallyvm_tests::host::{self, assert_refused};
use tallyvm_tests::perf::{Profile, RECORD, stat, try_stat};
use tallyvm_tests::profile::Watcher;
use tallyvm_tests::{Guest, Needs, Place, Test, Vm, for_each_kernel, run_suite, stacks};

const INTEL: &str = "--cpus 2 --vpmu=model=intel,source=clock";
const AMD: &str = "--cpus 1 --vpmu=model=amd,source=clock";

fn main() -> ExitCode {
    run_suite(Place::Kvm(Flavour::Plain), || {
        let on_clock = |name, options, body| Test::in_guest(name, Needs::Nothing, options, body);
        let mut tests = vec![
            Test::new("the_fallback_is_stated", Needs::Lab, the_fallback_is_stated),
            on_clock(
                "intel::other_events_are_hidden",
                INTEL,
                other_events_are_hidden as fn(&mut Guest),
            ),
            on_clock(
                "intel::samples_follow_the_work",
                INTEL,
                samples_follow_the_work,
            ),
            on_clock(
                "intel::programs_of_32_bits_work",
                INTEL,
                programs_of_32_bits_work,
            ),
            on_clock("intel::log_is_clean", INTEL, Guest::assert_clean_log),
            on_clock("amd::other_events_read_zero", AMD, other_events_read_zero),
            on_clock("amd::halted_time_is_left_out", AMD, halted_time_is_left_out),
            Test::in_guest(
                "amd::user_rdpmc_works",
                Needs::ServedRdpmc,
                AMD,
                user_rdpmc_works,
            ),
            on_clock("amd::samples_follow_the_work", AMD, samples_follow_the_work),
            on_clock(
                "amd::an_odd_kernel_gets_no_user_rdpmc",
                AMD,
                an_odd_kernel_gets_no_user_rdpmc,
            ),
            on_clock("amd::log_is_clean", AMD, Guest::assert_clean_log),
            Test::new(
                "own_initrd_has_the_console",
                Needs::Nothing,
                own_initrd_has_the_console,
            ),
            Test::new(
                "without_apt_the_hosts_kernel_boots",
                Needs::Lab,
                without_apt,
            ),
        ];
        tests.extend(for_each_kernel(|version, kernel| {
            let mut tests = Vec::new();
            // A lab could not fetch the headers.
            let cache = Cache::open().unwrap();
            kmod::GUEST.build(&cache, kernel).unwrap();
            let paravirt = format!(
                "--cpus 1 --vpmu=model=paravirt,source=clock --kernel '{}'",
                kernel.elf(&cache).unwrap().display()
            );
            let checks = [
                (
                    "other_events_are_hidden",
                    other_events_are_hidden as fn(&mut Guest),
                ),
                ("samples_follow_the_work", samples_follow_the_work),
                ("log_is_clean", Guest::assert_clean_log),
            ];
            for (name, body) in checks {
                tests.push(Test::in_guest(
                    &format!("paravirt::{version}::{name}"),
                    Needs::Nothing,
                    &paravirt,
                    body,
                ));
            }
            let name = format!("profiler::{version}::stacks_are_whole");
            let options = format!("--cpus 1 --kernel '{}'", kernel.image().display());
            tests.push(Test::in_guest(
                &name,
                Needs::Lab,
                &options,
                stacks::stacks_are_whole,
            ));
            tests
        }));
        tests.push(frame_pointers());
        tests
    })
}

/// On a kernel without ORC, as Ubuntu's is.
fn frame_pointers() -> Test {
    let kernel = Cache::open().unwrap().path().join("frame-pointers/vmlinux");
    let options = format!("--cpus 1 --kernel '{}'", kernel.display());
    let name = "profiler::frame_pointers::system_calls_have_the_programs_stack";
    let test = Test::in_guest(name, Needs::Lab, &options, |guest| {
        assert_eq!(guest.sh("grep -c orc_unwind /proc/kallsyms; true"), "0");
        let mut recorder = Watcher::record(&format!("{} -F 499", guest.name()));
        stacks::sample_tower(guest, &recorder, "tower kkkkkkkk", "caller");
        let in_calls = recorder.stacks().with(";caller;").with(";do_syscall_64;");
        in_calls.assert_most_have(";main;a;b;", 95.0);
    });
    match kernel.exists() {
        true => test,
        false => test.ignored("needs the kernel that scripts/frame-pointer-kernel.sh builds"),
    }
}

fn the_fallback_is_stated() {
    let ended = Vm::bare("--vpmu").finish();
    assert!(ended.stderr.contains("using source=clock"), "{ended:?}");
    assert_eq!(
        (ended.status, &ended.summary["source"]),
        (Some(42), &"clock".into())
    );
    let by_name = "tallyvm run --vpmu=source=hardware -- true";
    assert_refused(
        by_name,
        &["no hardware performance counters", "source=clock"],
    );
}

fn other_events_are_hidden(guest: &mut Guest) {
    assert!(
        guest
            .sh("perf stat -x, -e instructions true")
            .starts_with("<not supported>")
    );
    let counts = try_stat(
        guest,
        "instructions,branches,cycles:u,cycles:k,cycles",
        "split 5",
    );
    let [None, None, Some(user), Some(kernel), Some(all)] = counts[..] else {
        panic!("{counts:?}");
    };
    assert!(user > kernel && user + kernel == all, "{counts:?}");
    assert_eq!(guest.ps()["estimated"], true);
}

fn other_events_read_zero(guest: &mut Guest) {
    for _ in 0..2 {
        let counts = stat(guest, "cycles,instructions", "loop");
        assert!(counts[0] > 0 && counts[1] == 0, "{counts:?}");
    }
    assert_eq!(guest.stderr().matches("instructions reads zero").count(), 1);
    assert!(guest.lost("unsupported"));
}

fn halted_time_is_left_out(guest: &mut Guest) {
    // The TSC ticks at the clock source's rate, halted or not.
    let counts = stat(guest, "cycles,msr/tsc/", "--all-cpus sleep 10");
    assert!(counts[0] < counts[1] / 4, "{counts:?}");
}

fn user_rdpmc_works(guest: &mut Guest) {
    assert!(guest.sh("rdpmc cycles").parse::<u32>().is_ok());
}

/// A kernel whose #GP handler starts with an instruction that the VMM does not know.
fn an_odd_kernel_gets_no_user_rdpmc(guest: &mut Guest) {
    const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
    const LONG_NOP: [u8; 4] = [0x0f, 0x1f, 0x40, 0x00];
    let symbols = guest.sh("grep -m2 -E ' (_text|asm_exc_general_protection)$' /proc/kallsyms");
    let address = |line: &str| u64::from_str_radix(&line[..16], 16).unwrap();
    let addresses: Vec<_> = symbols.lines().map(address).collect();

    let cache = Cache::open().unwrap();
    let mut elf = fs::read(Kernel::find_default(&cache).unwrap().elf(&cache).unwrap()).unwrap();
    let file = ElfFile64::<LittleEndian>::parse(&elf[..]).unwrap();
    let (text, _) = file.segments().next().unwrap().file_range();
    let handler = &mut elf[(text + addresses[1] - addresses[0]) as usize..][..4];
    assert_eq!(handler, ENDBR64);
    handler.copy_from_slice(&LONG_NOP);
    let path = guest.folder().join("odd");
    fs::write(&path, elf).unwrap();

    let mut odd = Guest::boot(&format!("{AMD} --kernel {}", path.display()));
    // It sees no offer in its mapped page, and so prints nothing.
    assert_eq!(odd.sh("rdpmc cycles"), "");
    assert_eq!(odd.try_sh("rdpmc unasked").0, 128 + 11);
    assert!(stat(&mut odd, "cycles", "loop")[0] > 0);
}

fn samples_follow_the_work(guest: &mut Guest) {
    guest.sh(&format!("{RECORD} -e cycles:u -c 20000003 split 40"));
    Profile::read(guest).assert_split(5.0);
}

fn programs_of_32_bits_work(guest: &mut Guest) {
    assert_eq!(guest.sh("compat"), "32 bits");
    assert_eq!(guest.try_sh("compat syscall").0, 128 + 4);
}

fn own_initrd_has_the_console() {
    let folder = tempfile::tempdir().unwrap();
    let initrd = folder.path().join("initrd");
    let init = File::open(format!("{}/echo-init", host::WORKLOADS)).unwrap();
    let entry = cpio::NewcBuilder::new("init").mode(0o100_755);
    cpio::write_cpio([(entry, init)].into_iter(), File::create(&initrd).unwrap()).unwrap();

    let mut vm = Vm::start(&format!("--cpus 1 --initrd {} --share .", initrd.display()));
    vm.write("typed before the boot\n");
    let ended = vm.finish();
    assert_eq!(ended.summary["exit"]["reason"], "power-off", "{ended:?}");
    assert_eq!(
        fs::read_to_string(vm.folder().join("line")).unwrap(),
        "typed before the boot\n"
    );
}

/// The lab runs the default kernel, so installing that makes it a host like any other.
fn without_apt() {
    let kernel = Kernel::find_default(&Cache::open().unwrap()).unwrap();
    let (image, modules) = (
        kernel.image().display(),
        kernel.modules().unwrap().display(),
    );
    let ended = host::try_sh(&format!(
        "mkdir -p /boot /lib/modules /tmp/no-apt
         ln -sf '{image}' /boot/vmlinuz-$(uname -r)
         ln -sfn '{modules}' /lib/modules/$(uname -r)
         PATH=/nowhere XDG_CACHE_HOME=/tmp/no-apt \"$TALLYVM\" run --cpus 1 -- /no/such/command"
    ));
    assert!(
        ended.0 == 127 && ended.1.contains("/no/such/command"),
        "{ended:?}"
    );
}
