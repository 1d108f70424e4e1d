//! Folded stacks: `VM;STATE;PROCESS;outermost;...;leaf COUNT`.

use std::io::{self, Write};

use super::Out;
use super::paths::{Kind, Labels, Path, ranks, samples, split};
use crate::Profile;
use crate::catalog::HOST_MARK;

pub(super) fn write(profile: &Profile, out: &mut Out) -> io::Result<()> {
    let (labels, mut paths) = Labels::with_paths(profile);
    // Each label with either thing that can follow it, so that the lines sort as their bytes do.
    let words = Vec::from_iter(labels.iter().flat_map(|label| {
        // Programs match a process's plain name here.
        let unmarked = label
            .text
            .strip_suffix(HOST_MARK)
            .filter(|_| label.kind == Kind::Process);
        let word = disarm(unmarked.unwrap_or(&label.text));
        [format!("{word};"), format!("{word} ")]
    }));
    let ranks = ranks(&words);
    let word =
        |path: &Path, depth| 2 * labels.at(path, depth) + usize::from(depth + 1 == path.len());

    // Runs of paths, and how many labels the paths of each have in common.
    let mut pending = vec![(&mut paths[..], 0)];
    while let Some((run, common)) = pending.pop() {
        match &*run {
            [first, others @ ..] if others.is_empty() || common == first.len() => {
                for depth in 0..first.len() {
                    out.write_all(words[word(first, depth)].as_bytes())?;
                }
                writeln!(out, "{}", samples(run))?;
            }
            _ => {
                let runs = split(run, |path| ranks[word(path, common)]);
                pending.extend(runs.rev().map(|run| (run, common + 1)));
            }
        }
    }
    Ok(())
}

/// The format has no escapes. A `;` would start a frame, and a final number would be taken for the
/// first of a differential profile's two counts.
fn disarm(text: &str) -> String {
    let text = text.trim().replace(';', ":");
    match text.rsplit_once(' ') {
        Some((start, end)) if end.parse::<f64>().is_ok() => format!("{start}_{end}"),
        _ => text,
    }
}
