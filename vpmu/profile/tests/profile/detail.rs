//! Inlined frames, threads, adapting periods and waits: from the writer to the reports.

use std::time::Duration;

use vpmu_profile::recording::{Merger, Sample, Thread, Writer};
use vpmu_profile::symbols::Line;
use vpmu_profile::{Format, Layer, Live, Profile, Selection, State, View};

use crate::recording::{record, records};
use crate::{Recorder, export, folded, has_line, read};

const FOLDED: &str = "\
web;guest-user;shop;main;handle;find;equal 10
web;guest-user;shop;main;save 12
web;hypervisor;tallyvm;[unknown] 1
";
const SECOND: u64 = 1_000_000_000;

/// The thread `reader` for a second, and then `writer` for one, at a period four times as long.
pub(crate) fn detailed(saves: u64) -> Vec<u8> {
    let mut recorder = Recorder::new();
    let source = recorder.source(Some("web"));
    let [main, handle, save] =
        recorder.frames(Layer::GuestUser, "/bin/shop", &["main", "handle", "save"])[..]
    else {
        unreachable!()
    };
    let lines = [("handle", 30), ("find", 20), ("equal", 10)];
    let writer = &mut recorder.0;
    writer.lines(
        handle,
        &lines.map(|(name, line)| Line::new(name, "/src/caf\u{e9}/shop.cc", line)),
    );
    let sample = |time, tid, frames| Sample {
        vcpu: Some(0),
        state: State::GuestUser,
        pid: 7,
        comm: "shop",
        exit: None,
        source,
        time,
        tid,
        frames,
    };
    let thread = |name| Thread {
        name: Some(name),
        is_host: false,
    };
    let (reading, saving) = ([main, handle], [main, save]);
    for time in 0..10 {
        writer.thread_sample(
            &sample(time * SECOND / 10, 8, &reading),
            thread("reader"),
            Some(1001),
        );
    }
    for time in 0..saves {
        writer.thread_sample(
            &sample(SECOND + time * SECOND / saves, 9, &saving),
            thread("writer"),
            Some(4001),
        );
    }
    let own = Sample {
        state: State::Hypervisor,
        comm: "tallyvm",
        pid: 99,
        ..sample(0, 99, &[])
    };
    writer.thread_sample(
        &own,
        Thread {
            name: None,
            is_host: true,
        },
        Some(1001),
    );
    writer.wait(&sample(SECOND / 2, 9, &saving), thread("writer"), SECOND);
    recorder.finish()
}

fn viewed(mut profile: Profile, lines: bool, threads: bool, format: Format) -> String {
    let mut view = View::default();
    (view.lines, view.threads) = (lines, threads);
    profile.set_view(view);
    export(&profile, format)
}

#[test]
fn what_is_written_merged_and_kept_reads_the_same() {
    let mut merged = Writer::new(Vec::new());
    let mut merger = Merger::default();
    for byte in detailed(3) {
        merger.feed(&[byte], &mut merged).unwrap();
    }
    let kept = include_bytes!("../../fixtures/recording-v1-detailed");
    for recording in [&detailed(3)[..], &merged.finish().unwrap(), kept] {
        assert_eq!(folded(recording), FOLDED);
        let waits = viewed(
            Profile::read_waits(recording).unwrap(),
            false,
            true,
            Format::Folded,
        );
        assert_eq!(waits, "web;off-cpu;shop;writer (9);main;save 1000000\n");
    }
}

#[test]
fn a_reader_of_the_first_kinds_alone_gets_whole_stacks() {
    let ours = detailed(3);
    let known = records(&ours).into_iter().filter(|&(kind, ..)| kind <= 10);
    let older = Vec::from_iter(
        ours[..12]
            .iter()
            .copied()
            .chain(known.flat_map(|(kind, payload, _)| record(kind, payload))),
    );
    assert!(
        folded(&older)
            .starts_with("web;guest-user;shop;main;handle 10\nweb;guest-user;shop;main;save 3\n")
    );
}

#[test]
fn the_view_shows_lines_and_threads_and_hides_inlined_functions() {
    let text = viewed(read(&detailed(3)), true, true, Format::Text);
    for words in [
        &["14", "samples"][..],
        &["web", "cycles", "1001", "to", "4001"],
        &["4.3%", "web", "tallyvm", "[host]"],
        &["52.2%", "12", "shop", "writer", "(9)"],
        &["43.5%", "43.5%", "equal", "(shop.cc:10)"],
    ] {
        assert!(has_line(&text, words), "{words:?} in {text}");
    }
    let mut profile = read(&detailed(3));
    profile.hide_inlined();
    assert!(
        viewed(profile, true, false, Format::Folded).contains(";main;handle (shop.cc:30) 10\n")
    );
}

#[test]
fn a_live_view_has_the_innermost_function_and_weighs_samples() {
    let mut live = Live::default();
    live.feed(&detailed(3)).unwrap();
    let hottest = live.take_shares();
    let hottest = hottest
        .iter()
        .map(|(hot, share)| (&*hot.function, hot.samples, (100.0 * share) as u32));
    assert_eq!(
        Vec::from_iter(hottest),
        [("save", 3, 52), ("equal", 10, 43), ("[unknown]", 1, 4)]
    );
}

#[test]
fn a_selection_narrows_samples_and_cuts_waits() {
    let selected = |mut profile: Profile, change: &dyn Fn(&mut Selection)| {
        let mut selection = Selection::default();
        change(&mut selection);
        let outcome = profile
            .select(&selection)
            .map_err(|error| error.to_string());
        outcome.map(|()| export(&profile, Format::Folded))
    };
    let samples = |change| selected(read(&detailed(3)), change);
    let saving = Ok("web;guest-user;shop;main;save 12\n".into());
    let from = |seconds| Some(Duration::from_secs(seconds)..Duration::MAX);
    assert_eq!(samples(&|it| it.tid = Some(9)), saving);
    assert_eq!(samples(&|it| it.thread = Some("writer".into())), saving);
    assert_eq!(
        selected(read(&detailed(3)), &|it| it.time = from(1)),
        saving
    );
    assert_eq!(
        samples(&|it| (it.pid, it.thread) = (Some(7), Some("x".into()))).unwrap_err(),
        "no samples of the process ID `7` have the thread name `x`; they have: reader, writer"
    );
    assert!(
        selected(read(&detailed(3)), &|it| it.time = from(5))
            .unwrap_err()
            .ends_with("they have: 0.000 to 1.667")
    );
    let waits = selected(Profile::read_waits(&detailed(3)[..]).unwrap(), &|it| {
        it.time = from(1)
    });
    assert_eq!(waits.unwrap(), "web;off-cpu;shop;main;save 500000\n");
}

#[test]
fn a_difference_names_the_function_that_grew() {
    let mut text = Vec::new();
    read(&detailed(6))
        .export_difference(&read(&detailed(5)), &mut text)
        .unwrap();
    let text = String::from_utf8(text).unwrap();
    let first = text
        .lines()
        .skip_while(|line| !line.starts_with("Functions whose share grew"))
        .nth(2);
    assert!(
        has_line(
            first.unwrap(),
            &["~+4.1", "64.5%", "68.6%", "+20.0%", "save"]
        ),
        "{text}"
    );
}

#[test]
fn an_id_that_both_sides_have_means_the_guests() {
    let mut profile = read(&crate::example());
    let mut selection = Selection::default();
    selection.pid = Some(7);
    profile.select(&selection).unwrap();
    assert_eq!(profile.samples(), 19);
}
