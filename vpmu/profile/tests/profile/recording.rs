//! Writing, reading, merging and following recordings, whole and broken.

use std::io::{self, Write};

use proptest::prelude::*;
use vpmu_profile::recording::{Merger, Writer};
use vpmu_profile::{Error, Format, Layer, Live, Profile, State};

use crate::{EXAMPLE, Recorder, example, folded, read, seeded};

const HEADER: usize = 12;
const SAMPLE: u16 = 6;
const CAVEATS: [&str; 2] = ["lost 1 sample of web: the ring was full", "no BTF"];

/// Each record's kind and payload, and where it ends.
pub(crate) fn records(recording: &[u8]) -> Vec<(u16, &[u8], usize)> {
    let word = |at: usize| u16::from_le_bytes([recording[at], recording[at + 1]]);
    let (mut records, mut start) = (Vec::new(), HEADER);
    while start < recording.len() {
        let end = start + 5 + usize::from(word(start + 2));
        records.push((word(start), &recording[start + 4..end - 1], end));
        start = end;
    }
    records
}

pub(crate) fn record(kind: u16, payload: &[u8]) -> Vec<u8> {
    [
        &kind.to_le_bytes(),
        &(payload.len() as u16).to_le_bytes(),
        payload,
        b"\n",
    ]
    .concat()
}

#[test]
fn what_is_written_and_a_file_of_version_1_read_the_same() {
    for recording in [
        &example()[..],
        include_bytes!("../../fixtures/recording-v1"),
    ] {
        assert_eq!(folded(recording), EXAMPLE);
        assert_eq!(read(recording).caveats(), CAVEATS);
    }
}

#[test]
fn a_file_cut_anywhere_opens_up_to_its_last_whole_record() {
    let whole = example();
    let records = records(&whole);
    for size in 1..whole.len() {
        let expected = records
            .iter()
            .filter(|&&(kind, _, end)| kind == SAMPLE && end <= size)
            .count();
        for zeros in [0, 4096] {
            let profile = read(&[&whole[..size], &vec![0; zeros]].concat());
            assert_eq!(profile.samples(), expected as u64, "{size} bytes");
            assert!(profile.caveats()[0].contains("cut short"), "{size} bytes");
        }
    }
}

#[test]
fn unknown_records_and_fields_are_skipped() {
    let ours = example();
    let mut later = ours[..HEADER].to_vec();
    for (kind, payload, _) in records(&ours) {
        later.extend(record(999, b"news"));
        later.extend(record(kind, &[payload, b"more"].concat()));
    }
    assert_eq!(folded(&later), EXAMPLE);
    assert_eq!(read(&later).caveats(), CAVEATS);
}

#[test]
fn what_follows_the_end_is_told_of() {
    let twice = example().repeat(2);
    assert_eq!(folded(&twice), EXAMPLE);
    let caveat = &read(&twice).caveats()[0];
    assert!(
        caveat.contains(&format!("({} bytes)", twice.len() / 2)),
        "{caveat}"
    );
}

#[test]
fn other_files_are_refused() {
    let error = |bytes: &[u8]| Profile::read(bytes).err().unwrap();
    assert!(matches!(error(b""), Error::Empty));
    assert!(matches!(error(b"PERFILE2 and so on"), Error::Foreign));
    assert!(matches!(error(&[0; 64]), Error::Foreign));
    assert!(matches!(error(b"TALLYREC\x02\0\0\0"), Error::Newer(2)));
}

#[test]
fn a_number_that_refers_to_nothing_ends_the_reading() {
    let whole = example();
    let end = whole.len() - 5;
    let profile = read(&[&whole[..end], &record(5, &[1, 99]), &whole[end..]].concat());
    assert_eq!(profile.samples(), 20);
    assert!(profile.caveats()[0].contains(&format!("damaged at byte {end}")));
}

#[test]
fn a_flush_that_failed_carries_on_where_it_stopped() {
    /// Takes three bytes at every other call.
    struct Slow(Vec<u8>, bool);
    impl Write for Slow {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.1 = !self.1;
            if self.1 {
                self.0.write(&bytes[..bytes.len().min(3)])
            } else {
                Err(io::ErrorKind::WouldBlock.into())
            }
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let mut writer = Writer::new(Slow(Vec::new(), false));
    Merger::default().feed(&example(), &mut writer).unwrap();
    while writer.flush().is_err() {}
    assert_eq!(folded(&writer.get_mut().0), EXAMPLE);
}

#[test]
fn frames_outlive_the_writers_memory_of_them() {
    let mut recorder = Recorder::new();
    let source = recorder.source(Some("web"));
    let before = recorder.frames(Layer::GuestUser, "/bin/shop", &["main"]);
    for number in 0..5000 {
        recorder.frames(Layer::GuestUser, "/bin/shop", &[&format!("{number:4000}")]);
    }
    let after = recorder.frames(Layer::GuestUser, "/bin/shop", &["main"]);
    assert_ne!(before, after);
    for frames in [before, after] {
        recorder.samples(1, source, State::GuestUser, "shop", &frames);
    }
    assert_eq!(folded(&recorder.finish()), "web;guest-user;shop;main 2\n");
}

#[test]
fn live_gives_each_sample_once() {
    let mut live = Live::default();
    example()
        .chunks(7)
        .for_each(|chunk| live.feed(chunk).unwrap());
    let hottest = live.take_hottest().into_iter();
    let lines = hottest.map(|hot| {
        format!(
            "{} {} {} {} {}",
            hot.vm, hot.state, hot.comm, hot.function, hot.samples
        )
    });
    let expected = [
        "web guest-user shop b 10",
        "web hypervisor shop kvm_fast_pio 5",
        "web guest-kernel shop vfs_write 3",
        "- host sshd [libc.so.6] 1",
        "web guest-user shop [unknown] 1",
    ];
    assert_eq!(Vec::from_iter(lines), expected);
    assert_eq!(live.take_hottest(), []);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn merged_streams_stay_apart_however_they_arrive(piece in 1..200usize) {
        let mut other = Recorder::new();
        let frames = other.frames(Layer::GuestUser, "/bin/other", &["x", "y"]);
        let source = other.source(Some("web"));
        other.samples(2, source, State::GuestUser, "other", &frames);
        let streams = [example(), other.finish()];

        let mut writer = Writer::new(Vec::new());
        let mut mergers = [Merger::default(), Merger::default()];
        let mut notes = Vec::new();
        for index in 0..streams[0].len() {
            for (stream, merger) in streams.iter().zip(&mut mergers) {
                let bytes = stream.chunks(piece).nth(index).unwrap_or_default();
                notes.extend(merger.feed(bytes, &mut writer).unwrap());
            }
        }
        prop_assert!(mergers.iter().all(Merger::has_ended));
        prop_assert_eq!(notes, ["no BTF"]);
        prop_assert_eq!((writer.samples(), writer.lost_samples()), (22, 1));
        let expected = EXAMPLE.replacen("web", "web#2;guest-user;other;x;y 2\nweb", 1);
        prop_assert_eq!(folded(&writer.finish().unwrap()), expected);
    }

    #[test]
    fn damage_never_panics_and_never_spreads(changes in prop::collection::vec(any::<(usize, u8)>(), 1..4)) {
        let mut recording = example();
        for (at, byte) in changes {
            let at = HEADER + at % (recording.len() - HEADER);
            recording[at] = byte;
        }
        let profile = read(&recording);
        for format in [Format::Text, Format::Folded, Format::Svg, Format::Pprof, Format::Perf] {
            profile.export(format, io::sink()).unwrap();
        }
        let mut writer = Writer::new(Vec::new());
        let merged = Merger::default().feed(&recording, &mut writer);
        prop_assert_eq!(Live::default().feed(&recording).is_ok(), merged.is_ok());
        prop_assert_eq!(read(&writer.finish().unwrap()).samples(), profile.samples());
    }
}
