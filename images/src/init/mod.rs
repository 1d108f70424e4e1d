//! The guest's process 1: it builds the guest's world, runs its commands and powers off. Or it
//! hands over to a disk's own init.
//!
//! All that it knows of the VMM is the session's port and the virtio-fs tags.

mod children;
mod command;
mod disk;
mod network;
mod root;
mod serve;
mod system;

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, process, thread};

use nix::sys::reboot::{RebootMode, reboot};

use crate::session::PORT_NAME;
pub use disk::check_root;
pub use root::UnsupportedRoot;

/// The kernel arguments that init needs, and some that shorten the boot. On Zen 2 and later,
/// `amd_pstate` would only complain that a guest has no frequency to set.
///
/// The caller adds `console=`, and `quiet` unless someone is reading that console.
pub const KERNEL_ARGS: &str = "panic=-1 no_timer_check tsc=reliable cryptomgr.notests \
    initcall_blacklist=jent_mod_init,ftrace_check_for_weak_functions,amd_pstate_init \
    rcupdate.rcu_expedited=1 noreplace-smp audit=0";

/// More of those, for a guest without a network. Setting up BPF's congestion control, and its
/// self-test, takes a twelfth of the default kernel's boot.
pub const OFFLINE_ARGS: &str = "initcall_blacklist=bpf_tcp_ca_kfunc_init,bpf_dummy_struct_ops_init";

/// The kernel argument with which it boots the first disk, instead of serving a session.
pub const BOOT_DISK: &str = "TALLYVM_BOOT=disk";
/// How the line starts that it leaves on the console when it fails.
pub const COMPLAINT: &str = "tallyvm init: ";

pub(crate) const PATH: &str = "/init";
/// The initramfs folder whose files are loaded as modules, in the order of their names.
pub(crate) const MODULES: &str = "/modules";

/// A step of the set-up that failed.
#[derive(Debug, thiserror::Error)]
#[error("cannot {step}: {cause}")]
struct Error {
    step: String,
    cause: io::Error,
}

trait Step<T> {
    /// Says what was being attempted, in words that follow "cannot".
    fn step(self, step: impl ToString) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, step: impl ToString) -> Result<T, Error> {
        self.map_err(|cause| Error {
            step: step.to_string(),
            cause: cause.into(),
        })
    }
}

/// Whether a kernel started this process from our initramfs.
pub fn is_guest_init() -> bool {
    process::id() == 1 && env::args_os().next().is_some_and(|name| name == PATH)
}

/// Serves one session, then powers the machine off.
pub fn main() -> ! {
    let is_asked = |(name, value)| format!("{name}={value}") == BOOT_DISK;
    let mut variables = env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    power_off(if variables.any(is_asked) {
        disk::boot()
    } else {
        serve_the_port()
    })
}

fn power_off(result: Result<(), Error>) -> ! {
    if let Err(error) = result {
        eprintln!("{COMPLAINT}{error}");
        // Powering off does not wait for the serial port.
        let _ = nix::sys::termios::tcdrain(io::stderr());
    }
    let _ = reboot(RebootMode::RB_POWER_OFF);
    // The kernel panics when init exits, which also ends the VM.
    process::exit(1)
}

fn serve_the_port() -> Result<(), Error> {
    system::mount_early()?;
    // If the port works without the module that failed, the host gets to hear about it.
    let modules = system::load_modules().inspect_err(|error| eprintln!("{COMPLAINT}{error}"));
    let port = open_port().step(format_args!("open the port {PORT_NAME}"))?;
    serve::first(port, modules, |result| power_off(result))
}

/// Ports and their names arrive some time after their driver has loaded.
fn open_port() -> io::Result<File> {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        match try_open_port() {
            Err(_) if Instant::now() < deadline => thread::sleep(Duration::from_millis(2)),
            result => return result,
        }
    }
}

fn try_open_port() -> io::Result<File> {
    let is_ours = |port: &fs::DirEntry| {
        fs::read_to_string(port.path().join("name")).is_ok_and(|name| name.trim() == PORT_NAME)
    };
    let mut ports = fs::read_dir("/sys/class/virtio-ports")?.flatten();
    let port = ports.find(is_ours).ok_or(io::ErrorKind::NotFound)?;
    let device = Path::new("/dev").join(port.file_name());
    File::options().read(true).write(true).open(device)
}
