//! A web page that needs no other file.
//!
//! All of the profile is in one block of gzip and Base64, so no text of a guest's is ever markup.
//! The block is the size of a [`Header`], the header as JSON, and then numbers. All are LEB128.
//!
//! | For each | Numbers |
//! |---|---|
//! | path | its thread, its state, how many labels it shares with the last path, how many more it has, and those |
//! | sample | the microseconds since the last one, its path, its weight |

use std::io::{self, BufWriter, Write};

use base64::prelude::BASE64_STANDARD;
use base64::write::EncoderWriter;
use flate2::Compression;
use flate2::write::GzEncoder;
use indexmap::IndexSet;
use serde::Serialize;

use super::Out;
use super::paths::{Kind, Labels};
use super::svg::tint;
use crate::{Profile, State};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Header<'a> {
    title: String,
    caveats: Vec<String>,
    is_off_cpu: bool,
    shows_threads: bool,
    microseconds: u64,
    /// Each one's label and colour.
    states: Vec<(Option<usize>, String)>,
    /// Each one's text, its object, and the state that it is coloured as, if that is always the same.
    labels: Vec<(&'a str, Option<String>, Option<usize>)>,
    /// The labels of each one's VM, its process and itself.
    threads: Vec<[usize; 3]>,
    paths: usize,
    frames: usize,
    samples: usize,
}

/// For a label that takes the colour of no state.
const GREY: usize = State::ALL.len();

pub(super) fn write(profile: &Profile, out: &mut Out) -> io::Result<()> {
    out.write_all(include_bytes!("page.html"))?;
    write!(out, "<style>\n{}</style>\n", include_str!("page.css"))?;
    write!(out, r#"<script id="data" type="text/plain">"#)?;
    let text = EncoderWriter::new(&mut *out, &BASE64_STANDARD);
    let mut data = BufWriter::with_capacity(1 << 16, GzEncoder::new(text, Compression::fast()));
    write_data(profile, &mut data)?;
    data.into_inner()?.finish()?.finish()?;
    write!(out, "</script>\n<script>\n\"use strict\";\n")?;
    out.write_all(include_bytes!("profile.js"))?;
    out.write_all(include_bytes!("page.js"))?;
    writeln!(out, "</script>")
}

fn write_data(profile: &Profile, out: &mut impl Write) -> io::Result<()> {
    let (labels, paths) = Labels::with_paths(profile);
    let (mut threads, mut states) = (IndexSet::new(), [None; GREY]);
    let mut is_used = vec![false; labels.iter().len()];
    let thread_of = Vec::from_iter(paths.iter().map(|path| {
        let owner @ [vm, state, process, thread] = labels.owner(path);
        let frames = path.depths().map(|depth| labels.at(path, depth));
        frames.chain(owner).for_each(|label| is_used[label] = true);
        states[path.site.state as usize] = Some(state);
        threads.insert_full([vm, process, thread]).0 as u32
    }));
    let described = labels.iter().zip(is_used).map(|(label, is_used)| {
        let colours = [State::Hypervisor, State::Host].map(|state| labels.colour(label, state));
        let colour = match label.kind {
            Kind::Vm | Kind::Process | Kind::Thread | Kind::Nothing => Some(GREY),
            _ => (colours[0] == colours[1]).then_some(colours[0] as usize),
        };
        // What a filter has left out stays out of the file.
        match is_used {
            true => (&*label.text, labels.home(label), colour),
            false => ("", None, None),
        }
    });
    let header = Header {
        title: profile.title(),
        caveats: profile.caveats(),
        is_off_cpu: profile.is_off_cpu,
        shows_threads: profile.view.threads,
        microseconds: profile.duration() / 1000,
        states: states
            .into_iter()
            .zip(State::ALL.map(|state| tint(state, 0.0)))
            .collect(),
        labels: described.collect(),
        threads: threads.into_iter().collect(),
        paths: paths.len(),
        frames: paths.iter().map(|path| path.depths().len()).sum(),
        samples: profile.events.len(),
    };
    let header = serde_json::to_vec(&header)?;
    put(out, &[header.len()])?;
    out.write_all(&header)?;

    // Sorted, neighbours share most of their frames.
    let mut order = Vec::from_iter(0..paths.len() as u32);
    order.sort_unstable_by_key(|&index| paths[index as usize].frames);
    let mut places = vec![0; paths.len()];
    let (mut last, mut frames) = (Vec::new(), Vec::new());
    for (place, index) in (0_u32..).zip(order.into_iter().map(|index| index as usize)) {
        let path = &paths[index];
        frames.clear();
        frames.extend(path.depths().map(|depth| labels.at(path, depth)));
        let shared = frames
            .iter()
            .zip(&last)
            .take_while(|(one, other)| one == other)
            .count();
        put(
            out,
            &[
                thread_of[index] as usize,
                path.site.state as usize,
                shared,
                frames.len() - shared,
            ],
        )?;
        put(out, &frames[shared..])?;
        std::mem::swap(&mut last, &mut frames);
        places[index] = place;
    }
    let mut last = profile.span.unwrap_or_default().0 / 1000;
    for event in &profile.events {
        let since =
            (event.time / 1000).saturating_sub(std::mem::replace(&mut last, event.time / 1000));
        put(
            out,
            &[
                since as usize,
                places[event.site as usize] as usize,
                event.weight as usize,
            ],
        )?;
    }
    Ok(())
}

fn put(out: &mut impl Write, numbers: &[usize]) -> io::Result<()> {
    let mut bytes = [0; 10];
    (numbers.iter()).try_for_each(|number| {
        out.write_all(postcard::to_slice(number, &mut bytes).map_err(io::Error::other)?)
    })
}
