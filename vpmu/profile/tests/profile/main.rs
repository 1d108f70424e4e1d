//! Tests of the crate through its public interface. They need gcc, binutils, dwz, xz, perf and Go.

#![cfg(test)]

mod detail;
mod export;
mod firefox;
mod lines;
mod recording;
mod symbols;
mod tools;

use std::process::Command;

use vpmu_profile::recording::{FrameId, Object, Sample, Source, SourceId, Writer};
use vpmu_profile::{Format, Layer, Profile, State};

const HOSTILE: &str = "<script>;\n\x1b[2J&\"\u{202e} 7";

/// What [`example`] holds.
const EXAMPLE: &str = "\
-;host;sshd;[libc.so.6] 1
web;guest-kernel;shop;main;save;vfs_write 3
web;guest-user;shop;[unknown] 1
web;guest-user;shop;main;a;b 10
web;hypervisor;shop;main;save;vfs_write;[exit:io];vcpu_run;kvm_fast_pio 5
";

fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

/// A writer, with shorthand.
struct Recorder(Writer<Vec<u8>>);

impl Recorder {
    fn new() -> Self {
        Self(Writer::new(Vec::new()))
    }

    fn source(&mut self, vm: Option<&str>) -> SourceId {
        self.0.source(&Source {
            vm: vm.map(String::from),
            event: "cycles".into(),
            period: 1000,
            emulated: true,
        })
    }

    /// An empty name stands for none.
    fn frames(&mut self, layer: Layer, path: &str, names: &[&str]) -> Vec<FrameId> {
        let object = self.0.object(&Object {
            layer,
            path: path.into(),
            id: vec![layer as u8; 20],
        });
        let frame = |(address, name): (u64, &&str)| {
            self.0
                .frame(object, address, Some(*name).filter(|name| !name.is_empty()))
        };
        (0..).zip(names).map(frame).collect()
    }

    fn samples(
        &mut self,
        count: u64,
        source: SourceId,
        state: State,
        comm: &str,
        frames: &[FrameId],
    ) {
        for _ in 0..count {
            let time = self.0.samples() * 10_000_000;
            let vcpu = (state != State::Host).then_some(0);
            let exit = (state == State::Hypervisor).then_some("io");
            self.0.sample(&Sample {
                source,
                time,
                vcpu,
                state,
                pid: 7,
                tid: 7,
                comm,
                exit,
                frames,
            });
        }
    }

    fn finish(self) -> Vec<u8> {
        self.0.finish().unwrap()
    }
}

/// A recording with every kind of record in it.
fn example() -> Vec<u8> {
    let mut recorder = Recorder::new();
    let (web, host) = (recorder.source(Some("web")), recorder.source(None));
    let hot = recorder.frames(Layer::GuestUser, "/bin/shop", &["main", "a", "b"]);
    recorder.samples(10, web, State::GuestUser, "shop", &hot);
    recorder.samples(1, web, State::GuestUser, "shop", &[]);
    let mut stack = recorder.frames(Layer::GuestUser, "/bin/shop", &["main", "save"]);
    stack.extend(recorder.frames(Layer::GuestKernel, "[kernel]", &["vfs_write"]));
    recorder.samples(3, web, State::GuestKernel, "shop", &stack);
    stack.extend(recorder.frames(Layer::HostUser, "/bin/tallyvm", &["vcpu_run"]));
    stack.extend(recorder.frames(Layer::HostKernel, "[kernel]", &["kvm_fast_pio"]));
    recorder.samples(5, web, State::Hypervisor, "shop", &stack);
    let unnamed = recorder.frames(Layer::HostUser, "/lib/libc.so.6", &[""]);
    recorder.samples(1, host, State::Host, "sshd", &unnamed);
    recorder.0.lost(web, 1, "the ring was full");
    recorder.0.note("no BTF");
    recorder.0.note("no BTF");
    recorder.finish()
}

/// A recording with [`HOSTILE`] wherever text can go.
fn hostile() -> Vec<u8> {
    let mut recorder = Recorder::new();
    let source = recorder.0.source(&Source {
        vm: Some(HOSTILE.into()),
        event: HOSTILE.into(),
        period: 1,
        emulated: false,
    });
    let frames = &recorder.frames(
        Layer::GuestUser,
        HOSTILE,
        &["", &HOSTILE.repeat(999), HOSTILE],
    );
    for (state, exit) in [(State::GuestUser, None), (State::Hypervisor, Some(HOSTILE))] {
        recorder.0.sample(&Sample {
            source,
            time: 0,
            vcpu: None,
            state,
            pid: 1,
            tid: 1,
            comm: HOSTILE,
            exit,
            frames,
        });
    }
    recorder.0.note(HOSTILE);
    recorder.0.lost(source, 1, HOSTILE);
    recorder.finish()
}

fn read(recording: &[u8]) -> Profile {
    Profile::read(recording).unwrap()
}

fn export(profile: &Profile, format: Format) -> String {
    let mut out = Vec::new();
    profile.export(format, &mut out).unwrap();
    String::from_utf8(out).unwrap()
}

fn folded(recording: &[u8]) -> String {
    export(&read(recording), Format::Folded)
}

/// Whether a line has these words, and perhaps others between them.
fn has_line(text: &str, words: &[&str]) -> bool {
    text.lines().any(|line| {
        let mut present = line.split_whitespace();
        words
            .iter()
            .all(|word| present.any(|present| present == *word))
    })
}

#[track_caller]
fn assert_inert(text: &str) {
    assert!(
        text.chars().all(|c| matches!(c, '\n' | '\t' | ' '..='~')),
        "{text:?}"
    );
}

/// The standard output and standard error of a command that must succeed.
fn run(command: &mut Command) -> (String, String) {
    let output = (command.output()).unwrap_or_else(|error| {
        panic!("cannot run {command:?}: {error}; `make check` installs it")
    });
    let [out, errors] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success(), "{command:?}: {errors}");
    (out, errors)
}
