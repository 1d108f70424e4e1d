//! What goes over a connection to the broker.
//!
//! A message is two little-endian `u32`s, the protocol's version and the body's size, and then the
//! body as JSON. Readers skip fields that they do not know. Each request but a report and a
//! notice has one reply, in order. [`Reply::Terms`] may come between any two.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vpmu_base::framing::{self, BadHeader};

use crate::{Limits, Terms, Usage};

/// The protocol's version.
pub const VERSION: u32 = 1;
/// The largest body of a request.
pub const MAX_REQUEST: usize = 16 << 10;
/// The largest body of a reply.
pub const MAX_REPLY: usize = 16 << 20;

/// What a client sends.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "kebab-case")]
pub enum Request {
    /// Makes the connection a VM's lease, with no counters. Answered by [`Reply::Granted`].
    Join(Applicant),
    /// Asks for counters, once. Answered by [`Reply::Granted`].
    Take(Ask),
    /// What the VM has used since its last report. It is never sent twice.
    Report {
        /// A steady clock of the client's, read before it sent this.
        stamp: Duration,
        /// The growth.
        usage: Usage,
    },
    /// For the audit log.
    Notice(Notice),
    /// Answered by [`Reply::Pmu`].
    Probe,
    /// Answered by [`Reply::Opened`], with a stopped perf event that counts in guest mode only.
    Open {
        /// One of the client's own.
        thread: i32,
        /// As `perf` spells it.
        event: String,
    },
    /// Answered by [`Reply::Policy`].
    List,
    /// Answered by [`Reply::Usage`].
    Usage,
    /// Overrides a tenant's keys. Answered by [`Reply::Done`] once that is stored.
    Set {
        /// Whose.
        tenant: String,
        /// Keys and values. An empty value takes an override back.
        values: Vec<(String, String)>,
    },
}

/// Further requests, since [`Request`] is closed to additions. On the socket they are all alike.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ExtraRequest {
    /// Answered by [`ExtraReply::UsageByVm`].
    UsageByVm,
}

/// Their replies.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "reply", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ExtraReply {
    /// This host's VMs, of the tenants that the caller may act for.
    UsageByVm {
        /// By tenant, and then by name.
        tenants: BTreeMap<String, BTreeMap<String, VmView>>,
    },
    /// As [`Reply::Refused`].
    Refused {
        /// Why not, and the remedy.
        reason: String,
    },
}

/// What the VMs of one name have used on this host, since its broker started.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct VmView {
    /// In all.
    pub total: Usage,
    /// Whether one has a lease now.
    pub is_running: bool,
    /// Its counters times its vCPUs.
    pub counters: u32,
}

/// A VM that wants a lease.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Applicant {
    /// `None` is the only one that the user may act for.
    pub tenant: Option<String>,
    /// Its name, for the audit log.
    pub vm: String,
    /// How many vCPUs it has.
    pub vcpus: u8,
}

/// Counters for each vCPU.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Ask {
    /// As many as it could use.
    pub wanted: u8,
    /// With fewer than this, it would rather be refused.
    pub least: u8,
    /// Whether it would rather be refused than have no branch trace.
    pub needs_bts: bool,
    /// From a VM that has reconnected: how many it is still using.
    pub resumed: Option<u8>,
    /// As in [`Request::Report`].
    pub stamp: Duration,
}

/// Something that has happened to a VM.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Notice {
    /// What.
    pub kind: NoticeKind,
    /// In words.
    pub detail: String,
}

/// What has happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NoticeKind {
    /// A limit has stopped the guest or a profiler.
    Denied,
    /// The host counts or samples the guest.
    Profiled,
    /// The host traces its branches.
    Traced,
}

/// What the broker sends.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "reply", rename_all = "kebab-case")]
pub enum Reply {
    /// New terms, unasked.
    Terms(Terms),
    /// The lease.
    Granted {
        /// How many counters the guest should be shown.
        size: u8,
        /// Its first terms.
        terms: Terms,
    },
    /// The host's PMU.
    Pmu {
        /// The architectural events that it has.
        events: Vec<String>,
        /// How many general counters are free.
        counters: u8,
    },
    /// A descriptor comes with it.
    Opened,
    /// The policy in force, as far as it concerns the caller.
    Policy(PolicyView),
    /// The usage of the tenants that the caller may act for.
    Usage {
        /// By name.
        tenants: BTreeMap<String, UsageView>,
    },
    /// It is done.
    Done,
    /// It is not.
    Refused {
        /// Why not, and the remedy.
        reason: String,
    },
}

/// The policy in force.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PolicyView {
    /// This host's limits.
    pub host: HostLimits,
    /// By name.
    pub tenants: BTreeMap<String, TenantView>,
}

/// A host's own limits. `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostLimits {
    /// Physical counters that one vCPU may hold.
    pub counters: Option<u32>,
    /// Overflow interrupts for all guests together.
    pub samples_per_second: Option<u32>,
}

/// One tenant's policy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TenantView {
    /// Who may act for it, beside root.
    pub users: Vec<String>,
    /// And whose members.
    pub groups: Vec<String>,
    /// Its limits.
    #[serde(flatten)]
    pub limits: Limits,
    /// The keys that `quota set` has overridden.
    pub overridden: Vec<String>,
}

/// One tenant's usage, on all hosts.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct UsageView {
    /// Since the store was made.
    pub total: Usage,
    /// In this day of UTC.
    pub today: Usage,
    /// Its VMs on this host.
    pub leases: u32,
    /// Their counters times their vCPUs.
    pub counters: u32,
}

/// Why bytes are no message.
#[derive(Debug, thiserror::Error)]
pub enum Malformed {
    /// The peer is another release, or no peer at all.
    #[error("it has protocol version {0}, not {VERSION}; use the same tallyvm on both sides")]
    Version(u32),
    /// Its size is past the limit.
    #[error("it has {0} bytes, and the limit is {1}")]
    TooLarge(usize, usize),
    /// Its body is not what it should be.
    #[error("it is not understood: {0}")]
    Body(#[from] serde_json::Error),
}

/// A whole message.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let body = serde_json::to_vec(message).expect("messages have only strings for keys");
    framing::frame(VERSION, &body)
}

/// The size of the body that follows this header.
pub fn body_size(header: [[u8; 4]; 2], limit: usize) -> Result<usize, Malformed> {
    framing::body_size(header, VERSION, limit).map_err(|bad| match bad {
        BadHeader::Version(version) => Malformed::Version(version),
        BadHeader::TooLarge(size) => Malformed::TooLarge(size, limit),
    })
}
