//! `tallyvm report` with a debuginfod server on loopback.

#![cfg(test)]

mod recording;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc::{self, Receiver};
use std::thread;

use vpmu_profile::recording::Object;
use vpmu_profile::symbols::Binary;
use vpmu_profile::{Layer, State};

const BUILD: &str = "
    echo 'static inline __attribute__((always_inline)) int scale(int x) { return x * 77; }
          int serve(int x) { return scale(x) ^ 1; }' > a.c
    gcc -O1 -g -nostdlib -shared a.c -o a; objcopy --only-keep-debug a debug; strip a";

/// Answers every request with this status and body, and tells of each.
fn serve(status: u16, body: Vec<u8>) -> (String, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let (tell, requests) = mpsc::channel();
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map(Result::unwrap);
            let _ = tell.send(Vec::from_iter(lines.take_while(|line| !line.is_empty())).remove(0));
            let head = format!(
                "HTTP/1.1 {status} x\r\nConnection: close\r\nContent-Length: {}\r\n\r\n",
                body.len()
            );
            client
                .write_all(&[head.as_bytes(), &body].concat())
                .unwrap();
        }
    });
    (url, requests)
}

/// Records a sample in the library, as a recorder that had no file would. Gives its build ID.
fn record(folder: &Path) -> String {
    let binary = Binary::open(&folder.join("a")).unwrap();
    let object = Object {
        layer: Layer::GuestUser,
        path: "/in/the/guest".into(),
        id: binary.id().into(),
    };
    let frame = (binary.text().unwrap().start, None);
    let writer = recording::of_one_sample(folder, State::GuestUser, "a", &object, frame);
    writer.finish().unwrap();
    binary
        .id()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

#[test]
fn debug_files_are_fetched_checked_and_kept() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path();
    assert!(
        Command::new("sh")
            .args(["-ec", BUILD])
            .current_dir(folder)
            .status()
            .unwrap()
            .success()
    );
    let id = record(folder);
    let report = |cache: &str, urls: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tallyvm"));
        command
            .args(["report", "rec", "--lines", "--format", "folded"])
            .current_dir(folder)
            .env_clear();
        let output = command
            .env("DEBUGINFOD_URLS", urls)
            .env("DEBUGINFOD_CACHE_PATH", cache)
            .output()
            .unwrap();
        assert!(output.status.success());
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap())
    };
    let [named, unnamed] =
        ["serve (a.c:2);scale (a.c:1)", "[guest]"].map(|it| format!("web;guest-user;a;{it} 1\n"));

    let (lacking, misses) = serve(404, Vec::new());
    let (failing, _) = serve(500, Vec::new());
    let (having, requests) = serve(200, fs::read(folder.join("debug")).unwrap());
    let [stacks, said] = report("cache", &format!("{lacking} {failing} {having}"));
    assert_eq!(stacks, named);
    assert!(
        said.contains(failing.trim_end_matches('/')) && said.contains("DEBUGINFOD_URLS"),
        "{said}"
    );
    assert_eq!(report("cache", &having), [named, String::new()]);
    assert_eq!(
        Vec::from_iter(requests.try_iter()),
        [format!("GET /buildid/{id}/debuginfo HTTP/1.1")]
    );

    for _ in 0..2 {
        assert_eq!(report("empty", &lacking)[0], unnamed);
    }
    assert_eq!(misses.try_iter().count(), 2);
    let (lying, _) = serve(200, fs::read("/bin/sh").unwrap());
    let [stacks, said] = report("wrong", &lying);
    assert!(
        stacks == unnamed && said.contains("other than that build"),
        "{said}"
    );
    assert_ne!(report("wrong", &having)[0], unnamed);
}
