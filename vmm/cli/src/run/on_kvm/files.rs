//! The files that the VMM may still reach once its machine is built. All else is open by then.

use std::path::{Path, PathBuf};

use tallyvm_jail::Access;
use tallyvm_machine::control;
use vpmu_source::HostModule;

use crate::run::Args;

pub(super) fn confine(args: &Args) -> anyhow::Result<()> {
    if args.no_jail {
        return Ok(());
    }
    let folder_of = |file: &PathBuf| std::path::absolute(file).ok()?.parent().map(Path::to_owned);
    let mut allowed = vec![
        // For its own threads' statistics, and to learn of the host's PMU.
        ("/proc".into(), Access::Read),
        ("/sys".into(), Access::Read),
        (HostModule::PATH.into(), Access::Device),
        // To remove its control socket.
        (control::runtime_folder(), Access::Names),
    ];
    // To put an earlier recording back if this one cannot start, and to listen for a lab's relay.
    let relay = args.broker.as_ref().filter(|_| args.broker_relay);
    let folders = args.record.iter().chain(relay).filter_map(folder_of);
    allowed.extend(folders.map(|folder| (folder, Access::Names)));
    Ok(tallyvm_jail::confine_files(&allowed)?)
}
