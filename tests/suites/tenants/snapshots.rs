//! Guests that are saved by one process, and go on in another.

use std::fs;
use std::path::Path;

use kvm_ioctls::{Cap, Kvm};
use nix::sys::signal::Signal;
use serde_json::Value;
use tallyvm_tests::broker::Broker;
use tallyvm_tests::host::{self, assert_refused};
use tallyvm_tests::root::{Root, assert_exact, start_counting};
use tallyvm_tests::{Guest, Vm};
use tempfile::TempDir;

const FIXTURE: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../vmm/machine/fixtures/snapshot-v1"
);
const BARE: &str = "--kernel $WORKLOADS/bare-saved --memory 4M";

/// Ends `vm`, and gives the one that goes on for it.
fn migrate(vm: &mut Vm, folder: &Path, options: &str) -> Vm {
    let folder = folder.join(vm.name());
    host::sh(&format!(
        "tallyvm snapshot --stop {} {}",
        vm.name(),
        folder.display()
    ));
    assert_eq!(vm.finish().summary["exit"]["reason"], "stopped");
    Vm::start(&format!("--restore {} {options}", folder.display()))
}

/// Lets `bare-saved` go on from its first wait to its second.
fn assert_overflows_once(vm: &mut Vm, vpmu: &str) {
    vm.write("x");
    // The handler has seven instructions, and an EOI that KVM carries out unless the CPU can.
    // In the intel model the guest has a trace on, and following it turns APICv off.
    let apicv = fs::read("/sys/module/kvm_intel/parameters/enable_apicv");
    let has_apicv = apicv.is_ok_and(|setting| setting.starts_with(b"Y")) && vpmu.contains("amd");
    let count = 19_002 + 7 + u32::from(vpmu.contains("exact") || has_apicv);
    let records = if vpmu.contains("intel") {
        "records 5\n"
    } else {
        ""
    };
    let expected = format!("changed 0\ninterrupts 1\nstatus 1\ncount {count}\n{records}");
    assert_eq!(vm.read_to("waiting").0, expected, "{}", vm.stderr());
}

pub(crate) fn registers_and_interrupts_go_along() {
    let folder = tempfile::tempdir().unwrap();
    for vpmu in ["model=amd", "model=intel", "model=intel,source=exact"] {
        let mut vm = Vm::start(&format!("{BARE} --vpmu={vpmu}"));
        vm.read_to("waiting");
        vm = migrate(&mut vm, folder.path(), "");
        assert_overflows_once(&mut vm, vpmu);

        vm = migrate(&mut vm, folder.path(), "");
        vm.write("x");
        let (before, count) = vm.read_to("count");
        assert_eq!(
            (&*before, &*count),
            ("changed 0\ninterrupts 1\nstatus 1\n", "39004"),
            "{vpmu}"
        );

        for _ in 0..2 {
            vm.read_to("\n");
            vm = migrate(&mut vm, folder.path(), "");
        }
        vm.write("x");
        assert_eq!(vm.read_to("miscounted").1, "0", "{vpmu}");
        assert_eq!(vm.finish().status, Some(42));
    }
}

fn read_state(folder: &Path) -> Value {
    let text = fs::read_to_string(folder.join("state")).unwrap();
    serde_json::from_str(text.split_once('\n').unwrap().1).unwrap()
}

fn write_state(folder: &Path, state: &Value) {
    let json = state.to_string();
    let checksum = crc32fast::hash(json.as_bytes());
    let text = format!("tallyvm snapshot 1 {checksum:08x}\n{json}");
    fs::write(folder.join("state"), text).unwrap();
}

/// A snapshot of `bare-saved` at its first wait.
fn own_snapshot() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let mut vm = Vm::start(&format!("{BARE} --vpmu=model=intel,counters=4"));
    vm.read_to("waiting");
    let path = folder.path().display();
    host::sh(&format!("tallyvm snapshot --stop {} {path}", vm.name()));
    vm.finish();
    folder
}

pub(crate) fn the_first_format_runs() {
    let folder = tempfile::tempdir().unwrap();
    host::sh(&format!("cp {FIXTURE}/* {}", folder.path().display()));
    // A lab has its machine's TSC rate, and cannot scale it.
    let mut state = read_state(folder.path());
    state["tsc_khz"] = read_state(own_snapshot().path())["tsc_khz"].take();
    write_state(folder.path(), &state);
    let restore = format!("--restore {}", folder.path().display());
    assert_overflows_once(&mut Vm::start(&restore), "intel");
}

/// KVM's own PMU differs between Intel's generations, but the guest never saw it.
pub(crate) fn kvms_pmu_registers_do_not_matter() {
    const PERF_CAPABILITIES: u32 = 0x345;
    let folder = own_snapshot();
    let mut state = read_state(folder.path());
    let msrs = state["vcpus"][0]["kvm"]["msrs"].as_array_mut().unwrap();
    msrs.push(serde_json::json!([PERF_CAPABILITIES, u32::MAX]));
    write_state(folder.path(), &state);
    let restore = format!("--restore {}", folder.path().display());
    assert_overflows_once(&mut Vm::start(&restore), "intel");
}

pub(crate) fn what_cannot_run_is_refused() {
    let folder = own_snapshot();
    let path = folder.path().display();
    let restore = format!("tallyvm run --restore {path}");
    let whole = read_state(folder.path());
    let leaves = whole["cpuid"].as_array().unwrap();
    let leaf = leaves
        .iter()
        .position(|leaf| leaf["function"] == 7)
        .unwrap();
    let faster = (2 * whole["tsc_khz"].as_u64().unwrap()).into();
    let can_scale = Kvm::new().unwrap().check_extension(Cap::TscControl);
    let unscaled = (!can_scale).then(|| ("/tsc_khz".into(), faster, "cannot be scaled"));
    for (place, value, reason) in unscaled.into_iter().chain([
        ("/host_vendor".into(), "CentaurHauls".into(), "CentaurHauls"),
        (
            format!("/cpuid/{leaf}/ebx"),
            u32::MAX.into(),
            "lacks features",
        ),
        (
            "/vcpus/0/kvm/msrs/1".into(),
            serde_json::json!([0x1234, 5]),
            "MSR 0x1234",
        ),
    ]) {
        let mut changed = whole.clone();
        *changed.pointer_mut(&place).unwrap() = value;
        write_state(folder.path(), &changed);
        let (status, said) = host::try_sh(&restore);
        assert!(
            status == 125 && said.contains("this host cannot run") && said.contains(reason),
            "{said}"
        );
    }
    write_state(folder.path(), &whole);
    assert_refused(
        &format!("{restore} --vpmu=counters=2"),
        &["counters=4", "leave"],
    );
    host::sh(&format!("truncate -s -1 {path}/memory"));
    let (status, said) = host::try_sh(&restore);
    assert!(
        status == 125 && said.contains("memory is cut short"),
        "{said}"
    );
}

pub(crate) fn a_guest_with_a_share_has_none() {
    let mut vm = Vm::start(&format!("{BARE} --share /usr,ro"));
    vm.read_to("waiting");
    let folder = vm.folder();
    let (status, said) = host::try_sh(&format!(
        "tallyvm snapshot {} {}/new",
        vm.name(),
        folder.display()
    ));
    assert!(status == 1 && said.contains("--share"), "{said}");
    assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
}

pub(crate) fn a_folder_that_must_stay_is_refused() {
    let mut vm = Vm::start(BARE);
    vm.read_to("waiting");
    for (before, folder, cause) in [
        ("cd", ".", "the current folder"),
        ("mount -t tmpfs none", "empty", "a mount point"),
    ] {
        let (status, said) = host::try_sh(&format!(
            "cd {}; mkdir -p empty; unshare --mount sh -c '{before} empty; tallyvm snapshot {} {folder}'",
            vm.folder().display(),
            vm.name()
        ));
        assert!(
            status == 1 && said.contains(cause) && said.contains("inside it"),
            "{said}"
        );
    }
}

pub(crate) fn a_restore_takes_a_fresh_lease() {
    let broker = Broker::start("[tenants.acme]\ncounters = 4\n[tenants.other]", "");
    let folder = tempfile::tempdir().unwrap();
    let mut vm = Vm::start(&format!(
        "{BARE} --cpus 1 --vpmu=model=amd --tenant acme {}",
        broker.option()
    ));
    vm.read_to("waiting");
    let first = folder.path().join(vm.name());
    vm = migrate(&mut vm, folder.path(), &broker.option());
    assert_overflows_once(&mut vm, "amd");
    assert_eq!(
        ["vms", "counters"].map(|figure| broker.usage("acme", figure)),
        [1.0, 4.0]
    );

    broker.quota("set acme counters=3");
    assert_refused(
        &format!(
            "tallyvm run --restore {} {}",
            first.display(),
            broker.option()
        ),
        &["counters = 3"],
    );

    // Its tenant leads it to a broker in the usual place, as `--tenant` would.
    let (home, socket) = (broker.file(""), "/run/tallyvm-broker");
    let link = format!(
        "mkdir -p {socket}; mount --bind {} {socket}",
        home.display()
    );
    let restore = format!("tallyvm run --restore {}", first.display());
    assert_refused(
        &format!("unshare --mount sh -c '{link}; {restore}'"),
        &["counters = 3"],
    );
}

pub(crate) fn linux_counts_on_and_reboots() {
    let (root, _tap) = (Root::new(), host::Tap::add("root"));
    let mut guest = root.boot("--vpmu --net tap=tap0");
    guest.sh("ip address add 192.0.2.2/24 dev eth0; ip link set eth0 up");
    start_counting(&mut guest);

    // The first goes on, and changes its disk.
    let (saved, copy) = (root.file("saved"), root.file("copy.img"));
    let (saved, copy) = (saved.display(), copy.display());
    host::sh(&format!("tallyvm snapshot {} {saved}", guest.name()));
    for (disk, cause) in [
        (String::new(), "in use"),
        (format!("--disk {saved}/disk0.img"), "own copy"),
    ] {
        assert_refused(
            &format!("tallyvm run --restore {saved} {disk}"),
            &[cause, "to a new file"],
        );
    }
    assert_refused(
        &format!("tallyvm run --disk {saved}/disk0.img"),
        &["own copy", "to a new file"],
    );
    assert_exact(&mut guest);
    guest.write("poweroff -f\n");
    assert_eq!(guest.finish().summary["exit"]["reason"], "power-off");
    assert_refused(
        &format!("tallyvm run --restore {saved}"),
        &["root.img is not the disk", "disk0.img"],
    );

    host::sh(&format!("cp {saved}/disk0.img {copy}"));
    let mut guest = Guest::restored(Vm::start(&format!("--restore {saved} --disk {copy}")));
    assert_exact(&mut guest);
    guest.sh(
        "ping -c 1 192.0.2.1; head -c 999 /dev/hwrng > /dev/null; rm -r /tmp/*; echo kept > /note",
    );

    guest.write("reboot -f\n");
    guest.read_to("booted");
    guest.make_console_plain();
    assert_eq!(guest.sh("cat /note; nproc"), "kept\n2");
    start_counting(&mut guest);
    assert_exact(&mut guest);
    guest.write("echo c > /proc/sysrq-trigger\n");
    assert_eq!(guest.finish().summary["exit"]["reason"], "panic");
}

/// On AMD before Linux 6.9, only the module makes RDPMC fault.
pub(crate) fn linux_counts_on_without_the_module() {
    let root = Root::new();
    let mut guest = root.boot("--vpmu=counters=2 --cpus 1 --append pti=on");
    // So that the snapshot finds it in user mode.
    guest.sh("while :; do :; done &");
    let _none = host::Setting::no_reservation();
    let mut guest = Guest::restored(migrate(&mut guest, &root.file(""), ""));
    start_counting(&mut guest);
    assert_exact(&mut guest);
}

pub(crate) fn paravirt_counts_on() {
    let root = Root::new();
    let mut guest = root.boot("--vpmu=model=paravirt --cpus 1");
    start_counting(&mut guest);
    let mut guest = Guest::restored(migrate(&mut guest, &root.file(""), ""));
    assert_exact(&mut guest);
    assert_hears_the_button_though_late(guest);
}

fn assert_hears_the_button_though_late(mut guest: Guest) {
    guest.signal(Signal::SIGTERM);
    host::wait_for("a second press", || guest.stderr().contains("to shut down"));
    guest.write("dd if=/dev/input/event0 of=/dev/null bs=24 count=1 && poweroff -f\n");
    assert_eq!(guest.finish().summary["exit"]["reason"], "power-off");
}
