//! The time and peak memory of `tallyvm report`, in each format, on made-up recordings.

use std::fs::File;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use vpmu_profile::recording::{FrameId, Object, Sample, Source, Thread, Writer};
use vpmu_profile::{Layer, State};

const FORMATS: [&str; 7] = ["text", "folded", "svg", "pprof", "perf", "html", "firefox"];
const SAMPLES: [u64; 2] = [250_000, 1_000_000];
const TYPICAL_STACKS: u64 = 50_000;
const FUNCTIONS_PER_LAYER: u64 = 5_000;
const FRAMES_PER_FUNCTION: u64 = 4;
const MEASURE: &str = "--measure";

fn main() -> Result<()> {
    let args: Vec<_> = std::env::args().collect();
    if let [_, flag, recording, format] = &args[..]
        && flag == MEASURE
    {
        return measure(recording, format);
    }
    println!("Elapsed time, CPU time and peak resident memory of `tallyvm report`");
    let folder = tempfile::tempdir()?;
    let recording = folder.path().join("recording");
    println!(
        "{:8} {:>8}{}",
        "stacks",
        "samples",
        FORMATS.map(|format| format!("{format:>22}")).concat()
    );
    for (name, stacks) in [("typical", TYPICAL_STACKS), ("distinct", u64::MAX)] {
        for samples in SAMPLES {
            record(&recording, samples, stacks)?;
            let mut line = format!("{name:8} {samples:8}");
            for format in FORMATS {
                let mut measurer = Command::new(std::env::current_exe()?);
                let output = measurer
                    .arg(MEASURE)
                    .arg(&recording)
                    .arg(format)
                    .stderr(Stdio::inherit())
                    .output()?;
                ensure!(output.status.success(), "the {format} report failed");
                line += &String::from_utf8(output.stdout)?;
            }
            println!("{line}");
        }
        // For `make bench` to time in a browser.
        if let Some(pages) = std::env::var_os("TALLYVM_PAGES") {
            let mut report = tallyvm()?;
            let page = Path::new(&pages).join(format!("{name}.html"));
            ensure!(
                report
                    .arg(&recording)
                    .arg("-o")
                    .arg(page)
                    .status()?
                    .success()
            );
        }
    }
    Ok(())
}

fn tallyvm() -> Result<Command> {
    let mut command =
        Command::new(std::env::var_os("TALLYVM").context("TALLYVM is not set; run `make bench`")?);
    command.arg("report");
    Ok(command)
}

/// Runs in a process of its own, because the kernel keeps one peak for all of a process's children.
fn measure(recording: &str, format: &str) -> Result<()> {
    let start = Instant::now();
    let status = tallyvm()?
        .args([recording, "--format", format, "-o", "/dev/null"])
        .status()?;
    let seconds = start.elapsed().as_secs_f64();
    ensure!(status.success(), "tallyvm ended with {status}");
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    let cpu = (usage.user_time() + usage.system_time()).num_milliseconds() as f64 / 1e3;
    print!("{seconds:7.2} {cpu:4.2} s {:3} MiB", usage.max_rss() >> 10);
    Ok(())
}

/// Draws samples evenly from this many stacks, which are 16 to 24 frames deep.
fn record(path: &Path, samples: u64, stacks: u64) -> Result<()> {
    let mut writer = Writer::new(File::create(path)?);
    let sources = ["web", "db"].map(|vm| {
        writer.source(&Source {
            vm: Some(vm.into()),
            event: "cycles".into(),
            period: 1_000_000,
            emulated: false,
        })
    });
    let [user, kernel, host] =
        [Layer::GuestUser, Layer::GuestKernel, Layer::HostKernel].map(|layer| {
            let object = writer.object(&Object {
                layer,
                path: format!("/{layer:?}"),
                id: vec![layer as u8; 20],
            });
            Vec::from_iter((0..FUNCTIONS_PER_LAYER * FRAMES_PER_FUNCTION).map(|frame| {
                let name = format!(
                    "{layer:?}::some_module::function_{}",
                    frame / FRAMES_PER_FUNCTION
                );
                writer.frame(object, frame * 64, Some(&name))
            }))
        });
    for time in 0..samples {
        let seed = scramble(scramble(time) % stacks);
        let (state, layers): (_, &[&[FrameId]]) = match seed % 4 {
            0 => (State::Hypervisor, &[&user, &kernel, &host]),
            1 => (State::GuestKernel, &[&user, &kernel]),
            _ => (State::GuestUser, &[&user]),
        };
        let depth = 16 + (seed >> 8) as usize % 9;
        let mut caller = 0;
        let frames = Vec::from_iter((0..depth).map(|level| {
            // As in a real program, stacks share their roots and fan out towards their leaves.
            let callee = scramble(seed ^ level as u64) % (1 + level as u64 / 3);
            caller = scramble(caller + callee);
            let frames = layers[level * layers.len() / depth];
            frames[caller as usize % frames.len()]
        }));
        let pid = (seed >> 16) as u32 % 8;
        let sample = Sample {
            source: sources[(seed >> 24) as usize % 2],
            time: time * 250_000,
            vcpu: Some(time as u16 % 2),
            state,
            pid,
            tid: pid,
            comm: &format!("worker-{pid}"),
            exit: (state == State::Hypervisor).then_some("io"),
            frames: &frames,
        };
        writer.thread_sample(
            &sample,
            Thread {
                name: Some("worker"),
                is_host: false,
            },
            Some(1_000_000),
        );
    }
    writer.finish()?;
    Ok(())
}

/// A cheap stand-in for random numbers that is the same in every run.
fn scramble(value: u64) -> u64 {
    let round = |value: u64| (value ^ value >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    round(round(round(value.wrapping_add(1)))) >> 7
}
