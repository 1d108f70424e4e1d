//! The flame graph. It has no script, so it reads the same as an image in a web page.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io::{self, Write};
use std::ops::Range;

use super::paths::{Kind, Label, Labels, Path, ranks, samples, split};
use super::{Out, percent, shorten};
use crate::catalog::NO_VM;
use crate::{Layer, Profile, State};

// In pixels.
const WIDTH: f64 = 1200.0;
const MARGIN: f64 = 10.0;
const INSIDE: f64 = WIDTH - 2.0 * MARGIN;
const TOP: usize = 62;
const ROW: usize = 17;
const CHARACTER: f64 = 6.7;
const NARROWEST: f64 = 0.2;

// These bound the file's size, whatever the profile's.
const MOST_BOXES: usize = 10_000;
const MOST_ROWS: usize = 200;
const MOST_CAVEATS: usize = 8;
const LONGEST_TOOLTIP: usize = 300;

/// Paths that agree up to and including `depth`. The order is that in which they deserve room.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Block {
    samples: u64,
    depth: Reverse<usize>,
    /// How many samples lie to its left.
    left: u64,
    paths: (usize, usize),
}

pub(super) fn write(profile: &Profile, out: &mut Out) -> io::Result<()> {
    let (labels, mut paths) = Labels::with_paths(profile);
    let all = profile.total();
    let (blocks, is_whole) = lay_out(&labels, &mut paths);
    let mut caveats = profile.caveats();
    if caveats.len() > MOST_CAVEATS {
        caveats.truncate(MOST_CAVEATS);
        caveats.push("the text report has further notes".into());
    }
    if !is_whole {
        caveats.push(
            "the narrowest and deepest frames are not drawn; their samples count in their callers"
                .into(),
        );
    }
    let rows = blocks
        .iter()
        .map(|block| block.depth.0 + 1)
        .fold(0, usize::max);
    let floor = TOP + rows * ROW;
    let height = floor + caveats.len() * ROW + 10;

    writeln!(
        out,
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="DejaVu Sans Mono,Menlo,Consolas,monospace" font-size="11" fill="#1b1f24">
<style>g:hover rect {{ stroke: #1b1f24 }}</style>
<rect width="100%" height="100%" fill="#fff"/>"##
    )?;
    heading(profile, &paths, out)?;
    for block in &blocks {
        let (path, Reverse(depth)) = (&paths[block.paths.0], block.depth);
        let label = labels.get(labels.at(path, depth));
        let name = if label.kind == Kind::Vm && label.text == NO_VM {
            "(no VM)"
        } else {
            &label.text
        };
        let scale = INSIDE / all as f64;
        let (x, width) = (
            MARGIN + block.left as f64 * scale,
            block.samples as f64 * scale,
        );
        let y = floor - (depth + 1) * ROW;
        let home = labels
            .home(label)
            .map(|home| format!(" in {home}"))
            .unwrap_or_default();
        write!(
            out,
            r#"<g><title>{}: {}, {}</title><rect x="{x:.2}" y="{y}" width="{:.2}" height="{}" rx="1.5" fill="{}"/>"#,
            escape(&shorten(&format!("{name}{home}"), LONGEST_TOOLTIP)),
            profile.amount(block.samples),
            percent(block.samples, all),
            // A gap tells neighbours of one colour apart.
            width - (width / 4.0).min(0.8),
            ROW - 1,
            fill(
                label,
                labels.object(label).map(|object| object.layer),
                path.site.state
            ),
        )?;
        let room = ((width - 5.0) / CHARACTER) as usize;
        if room >= name.len().min(4) {
            let name = escape(&shorten(name, room));
            write!(
                out,
                r#"<text x="{:.1}" y="{}">{name}</text>"#,
                x + 3.0,
                y + 12
            )?;
        }
        writeln!(out, "</g>")?;
    }
    for (row, caveat) in (1..).zip(&caveats) {
        let caveat = escape(&shorten(
            &format!("Note: {caveat}"),
            (INSIDE / CHARACTER) as usize,
        ));
        writeln!(
            out,
            r##"<text x="{MARGIN}" y="{}" fill="#57606a">{caveat}</text>"##,
            floor + row * ROW
        )?;
    }
    writeln!(out, "</svg>")
}

/// The widest blocks, and whether they are all that there are.
fn lay_out(labels: &Labels, paths: &mut [Path]) -> (Vec<Block>, bool) {
    let ranks = ranks(&Vec::from_iter(labels.iter().map(|label| {
        // States go in their own order, and keep it from one VM to the next.
        let state = label
            .text
            .parse::<State>()
            .ok()
            .filter(|_| label.kind == Kind::State);
        (
            state,
            &label.text,
            labels
                .object(label)
                .map(|object| (object.layer, object.name())),
        )
    })));
    let fewest = (samples(paths) as f64 * NARROWEST / INSIDE).ceil() as u64;
    let count = paths.len();
    let mut is_whole = true;
    let mut children = |parent: Range<usize>, depth, mut left| {
        let mut blocks = Vec::new();
        let mut start = parent.start;
        let key = |path: &Path| {
            if depth < path.len() {
                ranks[labels.at(path, depth)]
            } else {
                u32::MAX
            }
        };
        for run in split(&mut paths[parent], key).filter(|run| depth < run[0].len()) {
            let (samples, end) = (samples(run), start + run.len());
            if samples >= fewest && depth < MOST_ROWS {
                blocks.push(Block {
                    samples,
                    depth: Reverse(depth),
                    left,
                    paths: (start, end),
                });
            } else {
                is_whole = false;
            }
            (start, left) = (end, left + samples);
        }
        blocks
    };
    let mut waiting = BinaryHeap::from(children(0..count, 0, 0));
    let mut chosen = Vec::new();
    while chosen.len() < MOST_BOXES
        && let Some(block) = waiting.pop()
    {
        waiting.extend(children(
            block.paths.0..block.paths.1,
            block.depth.0 + 1,
            block.left,
        ));
        chosen.push(block);
    }
    (chosen, is_whole && waiting.is_empty())
}

/// The title, and a legend with each state's share.
fn heading(profile: &Profile, paths: &[Path], out: &mut Out) -> io::Result<()> {
    let (all, title) = (profile.total(), escape(&profile.title()));
    writeln!(
        out,
        r#"<text x="{MARGIN}" y="23" font-size="15" font-weight="bold">{title}</text>"#
    )?;
    let mut x = MARGIN;
    for state in State::ALL.into_iter().filter(|_| !profile.is_off_cpu) {
        let sum = paths
            .iter()
            .filter(|path| path.site.state == state)
            .map(|path| path.samples)
            .sum();
        let entry = format!("{state} {}", percent(sum, all));
        writeln!(
            out,
            r#"<rect x="{x:.0}" y="35" width="13" height="13" rx="1.5" fill="{}"/><text x="{:.0}" y="46">{entry}</text>"#,
            tint(state, 0.1),
            x + 18.0,
        )?;
        x += 42.0 + entry.len() as f64 * CHARACTER;
    }
    Ok(())
}

fn fill(label: &Label, layer: Option<Layer>, state: State) -> String {
    // The same function has the same shade everywhere.
    let hash =
        (label.text.bytes()).fold(0u8, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte));
    let shade = f64::from(hash) / 255.0 * 0.2;
    match (label.kind, layer) {
        (Kind::Vm, _) => "#d5d9de".into(),
        (Kind::State | Kind::Exit, _) => tint(state, 0.0),
        (_, Some(Layer::GuestUser)) => tint(State::GuestUser, 0.25 + shade),
        (_, Some(Layer::GuestKernel)) => tint(State::GuestKernel, 0.25 + shade),
        (_, Some(Layer::HostUser)) => tint(state, 0.45 + shade),
        _ => tint(state, 0.2 + shade),
    }
}

/// A state's colour, with this much white in it.
pub(super) fn tint(state: State, white: f64) -> String {
    let colour: [u8; 3] = match state {
        State::GuestUser => [0x45, 0xbd, 0x82],
        State::GuestKernel => [0x55, 0xa5, 0xf0],
        State::Hypervisor => [0xf7, 0x8c, 0x2e],
        State::Host => [0xb9, 0x90, 0xdb],
    };
    let [red, green, blue] = colour.map(|part| part + (f64::from(255 - part) * white) as u8);
    format!("#{red:02x}{green:02x}{blue:02x}")
}

/// Enough for inert text between tags. None goes into an attribute.
fn escape(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
}
