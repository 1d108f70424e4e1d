//! What a VM says of itself beyond its status, for `ps`, `exec` and the API.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::bail;
use tallyvm_images::session::User;
use tallyvm_machine::control::{self, Answer, ExtraRequest, Response};
use tallyvm_machine::{Traffic, VcpuStats, VcpuUsage};

/// Answers [`ExtraRequest::Condition`].
#[derive(Serialize, Deserialize)]
pub(crate) struct Condition {
    /// Whether its command has started, or without one, its guest.
    pub(crate) is_ready: bool,
    pub(crate) is_paused: bool,
    /// The kinds of loss that go on. `None` if it cannot tell.
    pub(crate) present_losses: Option<Vec<String>>,
}

/// Answers [`ExtraRequest::Totals`].
#[derive(Serialize, Deserialize)]
pub(crate) struct Totals {
    pub(crate) vcpus: Vec<VcpuStats>,
    pub(crate) vpmus: Vec<VcpuUsage>,
    pub(crate) disks: Vec<Traffic>,
    pub(crate) networks: Vec<Traffic>,
}

/// Answers [`ExtraRequest::Exec`], ahead of the session.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Surroundings {
    /// Who runs the VM's own command.
    pub(crate) user: User,
    pub(crate) is_on_disk: bool,
}

pub(crate) fn answer_with(message: impl Serialize + 'static) -> Answer {
    Answer::with_stream(Response::Done, move |mut client| {
        let _ = control::send(&mut client, &message);
    })
}

/// Makes a request that is answered so, on a fresh connection.
pub(crate) fn ask<T: DeserializeOwned>(
    mut vm: &UnixStream,
    request: &ExtraRequest,
    timeout: Duration,
) -> anyhow::Result<T> {
    if let Response::Refused { reason } = control::exchange(vm, request, timeout)? {
        bail!("{}", crate::text::inert(&reason));
    }
    vm.set_read_timeout(Some(timeout))?;
    let message = control::receive(&mut vm)?;
    vm.set_read_timeout(None)?;
    Ok(message)
}
