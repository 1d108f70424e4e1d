//! The text, folded and SVG reports, and filters.

use std::collections::BTreeMap;

use proptest::prelude::*;
use vpmu_profile::{Filter, Format, Layer, State};

use crate::{
    HOSTILE, Recorder, assert_inert, example, export, folded, has_line, hostile, read, seeded,
};

#[test]
fn the_text_report_has_every_table() {
    let text = export(&read(&example()), Format::Text);
    for words in [
        &["20", "samples", "0.19", "1", "lost"][..],
        &["Note:", "no", "BTF"],
        &["web", "cycles", "1000", "emulated"],
        &["55.0%", "11", "web", "guest-user"],
        &["95.0%", "19", "web", "shop"],
        &["15.0%", "40.0%", "web", "guest:[kernel]", "vfs_write"],
        &["0.0%", "90.0%", "web", "guest:shop", "main"],
        &["25.0%", "5", "web", "io", "shop", "vfs_write"],
    ] {
        assert!(has_line(&text, words), "{words:?} in {text}");
    }
}

#[test]
fn a_recursive_function_counts_once_in_its_total() {
    let mut recorder = Recorder::new();
    let source = recorder.source(Some("web"));
    let frames = recorder.frames(Layer::GuestUser, "/x", &["f", "f", "f"]);
    recorder.samples(2, source, State::GuestUser, "x", &frames);
    let text = export(&read(&recorder.finish()), Format::Text);
    assert!(has_line(&text, &["100.0%", "100.0%", "f"]), "{text}");
}

#[test]
fn filters_combine_and_say_what_there_is() {
    let filtered = |vm: &str, state, comm: Option<&str>| {
        let mut profile = read(&example());
        let filter = Filter {
            vm: Some(vm.into()),
            state,
            comm: comm.map(String::from),
        };
        profile
            .retain(&filter)
            .map(|()| profile.samples())
            .map_err(|error| error.to_string())
    };
    assert_eq!(
        filtered("web", Some(State::GuestUser), Some("shop")),
        Ok(11)
    );
    assert_eq!(
        filtered("db", None, None).unwrap_err(),
        "no samples have the VM `db`; they have: -, web"
    );
    assert_eq!(
        filtered("web", None, Some("sshd")).unwrap_err(),
        "no samples of the VM `web` have the process name `sshd`; they have: shop"
    );
    let by_raw_name = Filter {
        comm: Some(HOSTILE.into()),
        ..Filter::default()
    };
    assert!(read(&hostile()).retain(&by_raw_name).is_ok());
}

/// The text of every tooltip, by an XML parser that is not ours.
fn tooltips(svg: &str) -> Vec<String> {
    let document = roxmltree::Document::parse(svg).unwrap();
    let elements = Vec::from_iter(document.descendants().filter(|node| node.is_element()));
    let expected = ["svg", "style", "g", "title", "rect", "text"];
    assert!(
        elements
            .iter()
            .all(|node| expected.contains(&node.tag_name().name()))
    );
    let titles = elements.iter().filter(|node| node.has_tag_name("title"));
    titles.map(|node| node.text().unwrap().into()).collect()
}

#[test]
fn guest_frames_keep_their_colour_under_the_hypervisor() {
    let svg = export(&read(&example()), Format::Svg);
    assert!(tooltips(&svg).contains(&"b in guest:shop: 10 samples, 50.0%".into()));
    let fills = |name: &str| {
        let boxes = svg
            .lines()
            .filter(|line| line.contains(&format!("<title>{name}")));
        Vec::from_iter(boxes.map(|line| &line.split_once("fill=").unwrap().1[..9]))
    };
    let main = fills("main ");
    assert_eq!(main, [main[0]; 3]);
    assert_eq!(fills("[exit:io]"), fills("hypervisor"));
    assert_ne!(fills("guest-user"), fills("hypervisor"));
}

#[test]
fn a_huge_profile_makes_a_graph_of_bounded_size() {
    let mut recorder = Recorder::new();
    let source = recorder.source(Some("web"));
    let deep = recorder.frames(Layer::GuestUser, "/x", &["f"; 5000]);
    for process in 0..500 {
        recorder.samples(1, source, State::GuestUser, &process.to_string(), &deep);
    }
    let svg = export(&read(&recorder.finish()), Format::Svg);
    assert_eq!(tooltips(&svg).len(), 10_000);
    assert!(svg.contains("are not drawn"));
}

#[test]
fn a_guests_text_stays_text() {
    let profile = read(&hostile());
    let [text, folded, svg] =
        [Format::Text, Format::Folded, Format::Svg].map(|format| export(&profile, format));
    [&text, &folded, &svg]
        .into_iter()
        .for_each(|report| assert_inert(report));
    let shown = r#"<script>;\n\u{1b}[2J&"\u{202e} 7"#;
    assert!(text.contains(shown));
    assert!(tooltips(&svg).contains(&format!("{shown}: 2 samples, 100.0%")));
    assert_eq!(
        Vec::from_iter(folded.lines().map(|line| line.split(';').count())),
        [6, 7]
    );
    assert!(folded.lines().next().unwrap().ends_with("_7 1"));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn folded_lines_are_distinct_and_sorted(
        stacks in prop::collection::vec(prop::collection::vec("f[.2_]?", 1..4), 0..30),
    ) {
        let mut recorder = Recorder::new();
        let source = recorder.source(Some("web"));
        let mut counts = BTreeMap::<_, u32>::new();
        for (stack, object) in stacks.iter().zip(["/a", "/b"].iter().cycle()) {
            let names = Vec::from_iter(stack.iter().map(String::as_str));
            let frames = recorder.frames(Layer::GuestUser, object, &names);
            recorder.samples(1, source, State::GuestUser, "x", &frames);
            *counts.entry(names.join(";")).or_default() += 1;
        }
        let mut lines = Vec::from_iter(counts.iter().map(|(stack, count)| format!("web;guest-user;x;{stack} {count}\n")));
        lines.sort();
        prop_assert_eq!(folded(&recorder.finish()), lines.concat());
    }
}
