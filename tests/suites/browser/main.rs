//! The HTML report, in a real browser. With `TALLYVM_PAGE` it only times the opening of that page.

#![allow(clippy::unwrap_used)]

mod chromium;

use std::env;
use std::fs::File;
use std::process::ExitCode;

use serde_json::json;
use tallyvm_tests::{Needs, Place, host, run_suite, tests};
use tempfile::TempDir;
use vpmu_profile::recording::{Object, Sample, Source, Thread, Writer};
use vpmu_profile::{Layer, State};

use chromium::Browser;

const HOSTILE: &str = "</script><img src=http://127.0.0.1:9/ onerror=alert(1)>";

fn main() -> ExitCode {
    if let Some(page) = env::var_os("TALLYVM_PAGE") {
        let seconds = Browser::start().open(page.as_ref()) / 1e3;
        println!("{} opens in {seconds:.2} s", page.display());
        return ExitCode::SUCCESS;
    }
    run_suite(Place::Outside, || {
        tests![Needs::Nothing:
            it_zooms_searches_and_inverts,
            one_box_has_a_functions_whole_cost,
            the_timeline_selects,
            waits_are_cut_at_a_selection,
            names_stay_text_and_nothing_is_fetched,
        ]
    })
}

struct Page {
    browser: Browser,
    folder: TempDir,
}

fn named(name: &str) -> String {
    format!(
        "[...document.querySelectorAll('.box')].find(box => box.textContent === {})",
        json!(name)
    )
}

fn by_id(id: &str) -> String {
    format!("document.getElementById('{id}')")
}

impl Page {
    /// Of a second in which the thread `reader` parses, and then one in which `writer` saves.
    fn open(options: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut writer = Writer::new(File::create(folder.path().join("rec")).unwrap());
        let source = writer.source(&Source {
            vm: Some("web".into()),
            event: "cycles".into(),
            period: 1000,
            emulated: false,
        });
        writer.note(HOSTILE);
        let mut frame = |layer, name| {
            let object = writer.object(&Object {
                layer,
                path: HOSTILE.into(),
                id: vec![1],
            });
            writer.frame(object, 0, Some(name))
        };
        let [main, parse, save, hostile] =
            ["main", "parse", "save", HOSTILE].map(|it| frame(Layer::GuestUser, it));
        let [write, emulate] = [
            frame(Layer::GuestKernel, "vfs_write"),
            frame(Layer::HostKernel, "emulate"),
        ];
        for time in 0..200 {
            let (state, thread, frames): (_, _, &[_]) = match (time / 100, time % 4) {
                (0, 0) => (State::GuestUser, HOSTILE, &[main, hostile]),
                (0, _) => (State::GuestUser, "reader", &[main, parse]),
                (_, 0) => (State::GuestUser, "writer", &[main, save]),
                (_, 1) => (State::GuestKernel, "writer", &[main, save, write]),
                _ => (State::Hypervisor, "writer", &[main, save, write, emulate]),
            };
            let sample = Sample {
                time: time * 10_000_000,
                vcpu: Some(0),
                pid: 7,
                tid: 7 + time as u32 / 100,
                comm: "shop",
                exit: (state == State::Hypervisor).then_some("io"),
                source,
                state,
                frames,
            };
            let thread = Thread {
                name: Some(thread),
                is_host: false,
            };
            writer.thread_sample(&sample, thread, None);
            if time == 100 {
                writer.wait(&sample, thread, 1_000_000_000);
            }
        }
        writer.finish().unwrap();
        host::sh(&format!(
            "cd {}; tallyvm report rec {options} -o page.html",
            folder.path().display()
        ));
        let mut browser = Browser::start();
        browser.open(&folder.path().join("page.html"));
        Self { browser, folder }
    }

    /// The boxes of this name, in whole percent of the graph's width.
    fn widths(&mut self, name: &str) -> Vec<u64> {
        let widths = self.browser.eval(&format!(
            "[...document.querySelectorAll('.box')].filter(box => box.textContent === {})
             .map(box => Math.round(100 * box.offsetWidth / box.parentNode.clientWidth)).sort()",
            json!(name)
        ));
        serde_json::from_value(widths).unwrap()
    }

    fn text(&mut self, id: &str) -> String {
        self.browser
            .eval(&format!("{}.textContent", by_id(id)))
            .as_str()
            .unwrap()
            .into()
    }
}

fn it_zooms_searches_and_inverts() {
    let mut page = Page::open("");
    assert_eq!(page.widths("emulate"), [25]);
    page.browser.click(&named("emulate"));
    assert_eq!(
        (page.widths("emulate"), page.widths("parse")),
        (vec![100], vec![])
    );
    page.browser.click(&by_id("reset"));
    assert_eq!(page.widths("emulate"), [25]);

    page.browser.click(&by_id("search"));
    page.browser.write("VFS_");
    assert_eq!(page.text("matched"), "37.5% match (75 samples)");
    assert_eq!(
        page.browser
            .eval("document.querySelectorAll('.match').length"),
        2
    );

    page.browser.click(&by_id("inverted"));
    let widest = page
        .browser
        .eval("document.querySelectorAll('.box')[1].textContent");
    assert_eq!(widest, "parse");
}

fn one_box_has_a_functions_whole_cost() {
    let mut page = Page::open("");
    assert_eq!(page.widths("save").len(), 3);
    let group = by_id("group");
    page.browser.eval(&format!(
        "{group}.value = 'process'; {group}.dispatchEvent(new Event('change'))"
    ));
    assert_eq!(
        (page.widths("save"), page.widths("[exit:io]")),
        (vec![50], vec![25])
    );
}

fn the_timeline_selects() {
    let mut page = Page::open("");
    // Both ends lie between two samples, so that a pixel more or less selects the same sixty.
    page.browser
        .drag("document.querySelector('canvas')", 0.4035, 0.103);
    let selection = page.text("selection");
    assert!(
        selection.starts_with("0.20") && selection.contains(" s to 0.80"),
        "{selection}"
    );
    assert_eq!(
        (page.widths("save"), page.widths("parse")),
        (vec![], vec![75])
    );
    page.browser.click(&by_id("clear"));
    page.browser
        .click("document.querySelector('[title*=writer]')");
    assert_eq!(
        (page.widths("emulate"), page.widths("parse")),
        (vec![50], vec![])
    );
    assert!(page.text("legend").contains("hypervisor 50.0%"));
}

fn waits_are_cut_at_a_selection() {
    let mut page = Page::open("--off-cpu");
    assert_eq!(page.widths("all: 1.000 s"), [100]);
    page.browser
        .drag("document.querySelector('canvas')", 0.25, 0.75);
    assert!(
        page.text("graph").starts_with("all: 0.50") || page.text("graph").starts_with("all: 0.49")
    );
}

fn names_stay_text_and_nothing_is_fetched() {
    let mut page = Page::open("--threads");
    page.browser.click(&named(HOSTILE));
    for id in ["details", "caveats", "timeline", "graph"] {
        assert!(page.text(id).contains(HOSTILE), "{id}");
    }
    assert_eq!(
        page.browser.eval("document.querySelectorAll('img').length"),
        0
    );
    let own = format!("file://{}/page.html", page.folder.path().display());
    assert_eq!(
        (&page.browser.requests, &page.browser.mishaps),
        (&vec![own], &vec![])
    );
}
