//! The Firefox Profiler's format, against the library that samply writes it with.

use std::collections::BTreeMap;

use fxprof_processed_profile as fxprof;
use serde_json::{Value, json};
use vpmu_profile::Viewer;

use crate::detail::detailed;
use crate::{EXAMPLE, example, read};

fn exported(recording: &[u8]) -> Value {
    let mut json = Vec::new();
    read(recording)
        .export_for(Viewer::Firefox, &mut json)
        .unwrap();
    serde_json::from_slice(&json).unwrap()
}

/// Its keys and types, with the first of each array.
fn shape(value: &Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .iter()
            .map(|(key, value)| (key, shape(value)))
            .collect(),
        Value::Array(items) => items.iter().take(1).map(shape).collect(),
        Value::String(_) => "text".into(),
        Value::Number(_) => 0.into(),
        Value::Bool(_) => false.into(),
        Value::Null => Value::Null,
    }
}

#[test]
fn it_has_the_librarys_version_and_shape() {
    let start = fxprof::Timestamp::from_nanos_since_reference(0);
    let epoch = fxprof::ReferenceTimestamp::from_millis_since_unix_epoch(0.0);
    let mut theirs = fxprof::Profile::new("x", epoch, fxprof::SamplingInterval::from_millis(1));
    let process = theirs.add_process("x", 1, start);
    let thread = theirs.add_thread(process, 1, start, true);
    let frame = fxprof::FrameInfo {
        frame: fxprof::Frame::Label(theirs.intern_string("x")),
        category_pair: fxprof::CategoryHandle::OTHER.into(),
        flags: fxprof::FrameFlags::empty(),
    };
    let stack = theirs.intern_stack_frames(thread, [frame].into_iter());
    theirs.add_sample(thread, start, stack, fxprof::CpuDelta::ZERO, 1);
    let (mut theirs, ours) = (serde_json::to_value(theirs).unwrap(), exported(&example()));

    // It is optional, and zeros would make the viewer draw each thread as idle.
    theirs["threads"][0]["samples"]
        .as_object_mut()
        .unwrap()
        .remove("threadCPUDelta");
    assert_eq!(shape(&ours), shape(&theirs));
    for version in ["preprocessedProfileVersion", "version"] {
        assert_eq!(ours["meta"][version], theirs["meta"][version]);
    }
}

#[test]
fn its_tables_give_the_recordings_stacks() {
    let mut sums = BTreeMap::<String, u64>::new();
    for thread in exported(&example())["threads"].as_array().unwrap() {
        let at =
            |table: &str, column: &str, index: u64| thread[table][column][index as usize].as_u64();
        for sample in 0..thread["samples"]["length"].as_u64().unwrap() {
            let stacks = std::iter::successors(at("samples", "stack", sample), |&it| {
                at("stackTable", "prefix", it)
            });
            let name = |stack| {
                let function = at("frameTable", "func", at("stackTable", "frame", stack)?)?;
                thread["stringArray"][at("funcTable", "name", function)? as usize].as_str()
            };
            let mut names = Vec::from_iter(stacks.map(|stack| name(stack).unwrap()));
            names.reverse();
            *sums.entry(names.join(";")).or_default() += at("samples", "weight", sample).unwrap();
        }
    }
    let lines = EXAMPLE.lines().map(|line| {
        line.splitn(4, ';')
            .last()
            .unwrap()
            .rsplit_once(' ')
            .unwrap()
    });
    assert_eq!(
        sums,
        lines
            .map(|(stack, count)| (stack.into(), count.parse().unwrap()))
            .collect()
    );
}

#[test]
fn it_has_threads_weights_lines_and_inlining() {
    let profile = exported(&detailed(3));
    let threads = profile["threads"].as_array().unwrap();
    let thread = |name: &str| {
        threads
            .iter()
            .find(|thread| thread["name"] == name)
            .unwrap()
    };
    assert_eq!(thread("writer")["samples"]["weight"], json!([4, 4, 4]));
    assert_eq!(
        (&thread("writer")["pid"], &thread("reader")["pid"]),
        (&json!("7"), &json!("7"))
    );
    let frames = &thread("reader")["frameTable"];
    assert_eq!(
        (&frames["line"], &frames["inlineDepth"]),
        (&json!([null, 30, 20, 10]), &json!([0, 0, 1, 2]))
    );
    assert_eq!(thread("reader")["stringArray"][2], "/src/caf\u{e9}/shop.cc");
}
