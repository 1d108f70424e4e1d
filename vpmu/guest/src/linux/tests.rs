//! Snapshots of a tiny Linux, whole and damaged.

use std::sync::Arc;

use proptest::prelude::*;

use crate::testing::*;
use crate::{GuestSample, Inspector, Observer, Wait, WaitScanner};

fn look(guest: &Guest) -> (GuestSample, Vec<String>) {
    let inspector = Arc::<Inspector>::default();
    let snapshot = Observer::new(inspector.clone()).sample(&guest.memory, &guest.state);
    (
        snapshot,
        inspector.findings().cloned().unwrap_or_default().lacks,
    )
}

fn names(snapshot: &GuestSample) -> Vec<&str> {
    let names = snapshot.kernel.iter().map(|frame| frame.name.as_deref());
    names.map(|name| name.unwrap_or("?")).collect()
}

#[test]
fn a_snapshot_reaches_from_a_module_down_to_the_program() {
    for release in RELEASES {
        let (snapshot, lacks) = look(&Guest::new(release, true));
        assert_eq!(lacks, [""; 0]);
        assert_eq!(names(&snapshot), ["helper", "inner", "outer"]);
        assert_eq!(snapshot.kernel[0].module.as_deref(), Some("mod"));
        let task = snapshot.task.unwrap();
        assert_eq!((task.pid, task.tid, &*task.name), (42, 43, "prog"));
        assert_eq!(snapshot.stack.unwrap().ip, PROGRAM + 9);
        let [mapping] = &*snapshot.mappings.unwrap() else {
            panic!()
        };
        assert_eq!((mapping.start, &*mapping.path), (PROGRAM, "/bin/prog"));
    }
}

#[test]
fn a_kernel_without_btf_gives_less_and_says_so() {
    let (snapshot, lacks) = look(&Guest::new(Release::V6_12, false));
    assert!(lacks[0].contains("CONFIG_DEBUG_INFO_BTF"));
    assert_eq!(names(&snapshot), ["?", "inner", "outer"]);
    assert!(snapshot.task.is_none() && snapshot.mappings.is_none());
}

#[test]
fn a_lost_kernel_stack_keeps_the_user_stack_beneath() {
    let guest = Guest::new(Release::V6_12, true);
    guest.put(STACK + 16, &[0x1234]);
    let (snapshot, _) = look(&guest);
    assert_eq!(names(&snapshot), ["helper", "inner"]);
    assert_eq!(snapshot.stack.unwrap().ip, PROGRAM + 9);
}

#[test]
fn frame_pointers_end_in_entry_code_with_the_user_stack_beneath() {
    let mut guest = Guest::new(Release::V6_12, true);
    // No rule covers any code, and `outer` has cleared BP before its call.
    guest.write(ORC_IPS, &[0, 0, 0, 0x10, 0, 0, 0, 0x10]);
    guest.put(STACK, &[0, TEXT + 0x205]);
    let (snapshot, _) = look(&guest);
    assert_eq!(names(&snapshot), ["helper", "outer"]);
    assert_eq!(snapshot.stack.unwrap().ip, PROGRAM + 9);

    // Before that call, the saved registers may still be those of the last entry.
    (guest.state.registers.ip, guest.state.registers.bp) = (TEXT + 0x204, 0);
    assert!(look(&guest).0.stack.is_none());
}

#[test]
fn a_backing_file_has_its_users_path_whichever_bit_marks_it() {
    for bit in [24, 25] {
        let guest = Guest::new(Release::V7_1, true);
        let path = || look(&guest).0.mappings.unwrap()[0].path.to_string();
        guest.put(FILE, &[1 << bit]);
        guest.put(FILE + 32, &[MOUNT + 16, DENTRIES[1]]);
        assert_eq!(path(), "/bin");
        // The bit means something else, and another object follows the file.
        guest.put(FILE + 32, &[MODULE, DENTRIES[1]]);
        assert_eq!(path(), "/bin/prog");
    }
}

#[test]
fn an_unreadable_kernel_is_searched_once_and_the_cause_is_named() {
    // Without its count the tables are of no known format. Without the tokens there are none.
    for (erased, cause) in [(4, "cannot read"), (0x4000, "CONFIG_KALLSYMS_ALL")] {
        let guest = Guest::new(Release::V7_1, true);
        guest.write(TEXT + 0x8000, b"Linux version %s\0Linux version 9.1.2-\x1b");
        guest.write(KALLSYMS, &vec![0; erased]);
        let first = Inspector::default();
        first.learn(&guest.memory, &guest.state);
        let lack = &first.findings().unwrap().lacks[0];
        assert!(lack.contains("9.1.2 ") && lack.contains(cause), "{lack}");

        // A second search would succeed here.
        let (whole, later) = (Guest::new(Release::V7_1, true), first.sibling());
        later.learn(&whole.memory, &whole.state);
        assert_eq!(later.findings(), first.findings());
    }
}

#[test]
fn a_retpoline_leads_to_its_target() {
    let mut guest = Guest::new(Release::V6_12, true);
    (guest.state.registers.ip, guest.state.registers.sp) = (TEXT + 0x1f0, STACK + 8);
    guest.put(STACK + 8, &[TEXT + 0x100]);
    assert_eq!(names(&look(&guest).0), ["return_thunk", "inner", "outer"]);
}

#[test]
fn loops_end() {
    let guest = Guest::new(Release::V6_12, true);
    // An interrupt that interrupted itself, and a folder that is its own grandparent.
    guest.put(PT_REGS + 128, &[TEXT + 0x104, 0x10, 0, STACK + 16]);
    guest.put(DENTRIES[1], &[DENTRIES[0]]);
    let (snapshot, _) = look(&guest);
    assert_eq!(
        names(&snapshot)[..5],
        ["helper", "inner", "outer", "inner", "outer"]
    );
    assert_eq!(snapshot.kernel.len(), super::DEEPEST_STACK);

    // A module list without an end, and a tree whose every child is its root.
    let mut guest = Guest::new(Release::V6_12, true);
    guest.state.registers.ip = MODULE_TEXT + 0x1000;
    guest.put(MODULE, &[MODULE]);
    let root = MAPLE_NODE | 2 << 3 | 6;
    guest.put(item(2), &[root]);
    guest.put(MAPLE_NODE + 8, &[1; 15]);
    guest.put(MAPLE_NODE + 128, &[root; 16]);
    let (snapshot, _) = look(&guest);
    assert_eq!(names(&snapshot), ["?", "inner", "outer"]);
    assert_eq!(snapshot.mappings.unwrap().len(), 0);
}

fn scanner(guest: &Guest) -> impl FnMut(u64) -> Vec<Wait> {
    let inspector = Arc::<Inspector>::default();
    inspector.learn(&guest.memory, &guest.state);
    let mut scanner = WaitScanner::new(inspector);
    move |now| {
        let mut waits = Vec::new();
        scanner.scan(&guest.memory, now, |wait| waits.push(wait));
        waits
    }
}

#[test]
fn a_wait_lasts_until_its_thread_has_run() {
    let guest = Guest::new(Release::V6_12, true);
    let mut scan = scanner(&guest);
    let (sample, details) = scan(10).remove(0).place.unwrap();
    assert_eq!(names(&sample), ["inner", "outer"]);
    assert_eq!(
        (sample.stack.unwrap().ip, &*details.thread.unwrap()),
        (PROGRAM + 9, "prog")
    );

    let mut parts = |now| {
        Vec::from_iter(
            scan(now)
                .iter()
                .map(|it| (it.since, it.until, it.is_runnable, it.goes_on)),
        )
    };
    assert_eq!(parts(20), []);
    guest.put(TASK + STATE, &[0]);
    assert_eq!(parts(30), [(10, 30, false, false), (30, 30, true, true)]);
    guest.put(TASK + STATE, &[0, 1]);
    assert_eq!(parts(40), [(30, 40, true, false)]);
}

#[test]
fn lists_of_tasks_that_loop_give_each_thread_once() {
    for link in [TASK + TASKS, TASK + THREAD_NODE] {
        let guest = Guest::new(Release::V6_12, true);
        guest.put(link, &[link]);
        assert_eq!(scanner(&guest)(0).len(), 1);
    }
}

fn word() -> impl Strategy<Value = u64> {
    let pointer = (0..ITEMS, 0..32u64).prop_map(|(index, low)| item(index) + low);
    prop_oneof![
        pointer,
        0..64u64,
        TEXT..TEXT + 0x300,
        Just(u64::MAX),
        any::<u64>()
    ]
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn corrupt_structures_leave_the_innermost_frame(
        damage in prop::collection::vec((0..ITEMS, 0..8u64, word()), 1..24),
        sp in word(), release in prop::sample::select(&RELEASES[..]),
    ) {
        let mut guest = Guest::new(release, true);
        for (index, field, value) in damage {
            guest.put(item(index) + 8 * field, &[value]);
        }
        guest.state.registers.ip = TEXT + 0x104;
        guest.state.registers.sp = sp;
        prop_assert_eq!(names(&look(&guest).0)[0].to_owned(), "inner");
        prop_assert!(scanner(&guest)(0).len() <= WaitScanner::MOST_THREADS);
    }

    /// The page tables, ORC, BTF and kallsyms.
    #[test]
    fn corrupt_tables_give_a_bounded_snapshot(
        damage in prop::collection::vec((
            prop::sample::select(&[0x2000, 0x3000, 0x4000, 0x1_0000, 0x1_1000, 0x1_2000, 0x2_0000, 0x2_1000u64][..]),
            0..0x1000u64, any::<u8>(),
        ), 1..200),
        release in prop::sample::select(&RELEASES[..]),
    ) {
        let guest = Guest::new(release, true);
        for (table, offset, value) in damage {
            guest.write(TEXT + table + offset, &[value]);
        }
        let (snapshot, _) = look(&guest);
        prop_assert!(snapshot.in_kernel && snapshot.kernel.len() <= super::DEEPEST_STACK);
    }
}
