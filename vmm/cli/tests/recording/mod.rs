//! A recording for `tallyvm report` to read.

use std::fs::File;
use std::path::Path;

use vpmu_profile::State;
use vpmu_profile::recording::{Object, Sample, Source, Writer};

/// Starts `rec` in `folder`, with one sample of the VM `web`. Its frame has this address and name.
pub(crate) fn of_one_sample(
    folder: &Path,
    state: State,
    comm: &str,
    object: &Object,
    (address, name): (u64, Option<&str>),
) -> Writer<File> {
    let mut writer = Writer::new(File::create(folder.join("rec")).unwrap());
    let source = writer.source(&Source {
        vm: Some("web".into()),
        event: "cycles".into(),
        period: 1,
        emulated: false,
    });
    let object = writer.object(object);
    let frames = &[writer.frame(object, address, name)];
    writer.sample(&Sample {
        source,
        time: 0,
        vcpu: Some(0),
        state,
        pid: 1,
        tid: 1,
        comm,
        exit: None,
        frames,
    });
    writer
}
