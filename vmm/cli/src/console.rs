//! `tallyvm console`: joins this terminal to a VM's serial port, until it detaches.

use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use tallyvm_machine::control::{ExtraRequest, Name};

use crate::process::fatal_signals;
use crate::terminal::Keyboard;
use crate::vms;

/// Ctrl-], as in telnet and virsh.
const DETACH: u8 = 0x1d;
/// After the end of its input, it stays until the guest has been silent for so long.
const SILENCE: Duration = Duration::from_secs(2);
const BETWEEN_LOOKS: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The VM, as `tallyvm ps` names it
    name: Name,
}

pub(crate) fn run(Args { name }: &Args) -> anyhow::Result<ExitCode> {
    let (_, port, _) = vms::call(&vms::find(name)?, &ExtraRequest::Console)
        .with_context(|| format!("cannot attach to {name}"))?;
    let (is_detached, has_input) = (
        Arc::<AtomicBool>::default(),
        Arc::new(AtomicBool::new(true)),
    );
    for signal in fatal_signals() {
        signal_hook::flag::register(signal, is_detached.clone())?;
    }
    if io::stdin().is_terminal() {
        log::info!("this is the console of {name}; Ctrl-] detaches");
    }
    let keyboard = Keyboard::grab_all();
    thread::spawn({
        let (port, is_detached, has_input) =
            (port.try_clone()?, is_detached.clone(), has_input.clone());
        move || match type_into(&port) {
            Ok(true) => is_detached.store(true, SeqCst),
            _ => has_input.store(false, SeqCst),
        }
    });

    port.set_read_timeout(Some(BETWEEN_LOOKS))?;
    let (mut bytes, mut last_active) = ([0; 4096], Instant::now());
    let has_closed = loop {
        match (&port).read(&mut bytes) {
            Ok(count @ 1..) => {
                let mut screen = io::stdout();
                if screen
                    .write_all(&bytes[..count])
                    .and_then(|()| screen.flush())
                    .is_err()
                {
                    break false;
                }
                last_active = Instant::now();
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            _ => break true,
        }
        if has_input.load(SeqCst) {
            last_active = Instant::now();
        }
        if is_detached.load(SeqCst) || last_active.elapsed() > SILENCE {
            break false;
        }
    };
    let _ = port.shutdown(Shutdown::Both);
    if keyboard.is_some() {
        crate::logger::write_lines("\n");
    }
    drop(keyboard);
    if has_closed {
        log::info!("the console has closed: {name} has ended, or its output was not read in time");
    }
    Ok(ExitCode::SUCCESS)
}

/// Returns whether the user has detached, rather than the input ended.
fn type_into(mut port: &UnixStream) -> io::Result<bool> {
    let mut keys = [0; 1024];
    loop {
        let count = io::stdin().read(&mut keys)?;
        let detach_at = keys[..count].iter().position(|&key| key == DETACH);
        port.write_all(&keys[..detach_at.unwrap_or(count)])?;
        if count == 0 || detach_at.is_some() {
            return Ok(count != 0);
        }
    }
}
