//! The options of `tallyvm run`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use nix::unistd::{self, Gid, Group, Uid};
use tallyvm_images::layout::Share;
use tallyvm_images::session::User;
use tallyvm_machine::MAX_CPUS;
use tallyvm_machine::control::Name;
use vpmu_kvm::{Model, Options as VpmuOptions};

use super::devices::{DiskOption, NetOption};
use crate::record::SamplingArgs;
use crate::units::{parse_size, parse_time};

const NET_HELP: &str = "Give the guest a network

user                                   outgoing IPv4 and DNS through passt, with no need for root
  ,publish=[ADDRESS:]HOSTPORT:GUESTPORT  lead a TCP port to the guest [default address: 127.0.0.1]
  ,loopback=PORT                         let the guest reach this port of the host's, at 10.0.2.2
tap=NAME                               a tap that exists
  ,mac=MAC                               with either: the guest's Ethernet address";

#[derive(clap::Args)]
#[command(mut_group("SamplingArgs", |sampling| sampling.requires("record")))]
pub(crate) struct Args {
    /// Give the guest performance counters (--help lists the options)
    #[arg(long, value_name = "OPTIONS", long_help = vpmu_help())]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "")]
    pub(super) vpmu: Option<VpmuOptions>,

    /// Number of vCPUs
    #[arg(long, value_name = "N", default_value_t = default_cpus(), value_parser = parse_cpus)]
    pub(crate) cpus: u8,

    /// Guest memory
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = parse_size)]
    pub(super) memory: u64,

    /// The name for `ps` and `stop` [default: a short unique one]
    #[arg(long)]
    pub(super) name: Option<Name>,

    /// End the VM this long after it starts to boot, and exit with 124
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub(super) timeout: Option<Duration>,

    /// Show the guest's console and what tallyvm is doing
    #[arg(long, short)]
    pub(super) verbose: bool,

    /// Boot this bzImage, ELF or multiboot kernel
    #[arg(long, value_name = "FILE")]
    pub(super) kernel: Option<PathBuf>,

    /// Boot the newest kernel in the first disk's /boot, with its initramfs
    #[arg(long, requires = "disk", conflicts_with_all = ["kernel", "initrd", "restore", "command"])]
    pub(super) kernel_from_disk: bool,

    /// Boot this initrd, which sees nothing of the host but --share
    #[arg(long, value_name = "FILE", conflicts_with_all = ["command", "user"])]
    pub(super) initrd: Option<PathBuf>,

    /// Add to the kernel's command line
    #[arg(long, value_name = "ARGS", allow_hyphen_values = true)]
    pub(super) append: Vec<String>,

    /// Write the guest's serial console to this file
    #[arg(long, value_name = "FILE")]
    pub(super) console: Option<PathBuf>,

    /// Run the command as USER[:GROUP], by name or number; not with --disk [default: you]
    #[arg(long, value_parser = parse_user)]
    pub(super) user: Option<User>,

    /// Give the guest a disk; the first is its root, and it sees nothing of the host but --share
    #[arg(
        long,
        value_name = "FILE[,format=raw|qcow2][,ro|,ephemeral][,backing=anywhere]",
        conflicts_with = "user"
    )]
    pub(super) disk: Vec<DiskOption>,

    /// Give the guest a network: `user`, which needs no root, or `tap=NAME` (--help lists the options)
    #[arg(long, value_name = "NETWORK", long_help = NET_HELP)]
    pub(super) net: Vec<NetOption>,

    /// In a lab: listen here, for the tallyvm outside to connect its passt
    #[arg(long, hide = true)]
    pub(super) net_relay: Option<PathBuf>,

    /// Print the VM's name once it runs, and leave it running
    #[arg(long, short)]
    pub(crate) detach: bool,

    /// Serve the HTTP API on this Unix socket
    #[arg(long, value_name = "SOCKET")]
    pub(super) api: Option<PathBuf>,

    /// Go on from what `tallyvm snapshot` saved; --disk and --net say where those are now
    #[arg(long, value_name = "DIR")]
    #[arg(conflicts_with_all = ["cpus", "memory", "kernel", "initrd", "append", "user", "share", "command"])]
    pub(super) restore: Option<PathBuf>,

    /// Run without seccomp filters
    #[arg(long)]
    pub(super) no_jail: bool,

    /// Share a host folder with the guest
    #[arg(long, value_name = "HOST[:GUEST][,ro]")]
    #[arg(value_parser = OsStringValueParser::new().try_map(|text| Share::parse(&text)))]
    pub(crate) share: Vec<Share>,

    /// Profile the VM into this file, for `tallyvm report`
    #[arg(long, value_name = "FILE")]
    pub(super) record: Option<PathBuf>,

    #[command(flatten)]
    pub(super) sampling: SamplingArgs,

    /// In a lab: append the recording to this file, which is being copied to the user's
    #[arg(long, hide = true, requires = "record")]
    pub(super) record_through: Option<PathBuf>,

    /// For `tallyvm count`: count the command, and write the tally to this file
    #[arg(long, hide = true, requires = "command")]
    pub(super) count_into: Option<PathBuf>,

    /// The same with the paths between its branches
    #[arg(long, hide = true, requires = "count_into")]
    pub(super) count_paths: bool,

    /// Write the VM's model, source, losses and exit to this file as JSON when it ends
    #[arg(long, value_name = "FILE")]
    pub(super) summary: Option<PathBuf>,

    /// Whose quota the VM runs under [default: the only tenant that names you]
    #[arg(long, value_name = "NAME")]
    pub(super) tenant: Option<String>,

    /// The broker to get its lease from [default: the host's, if it has one or --tenant is given]
    #[arg(long, value_name = "SOCKET")]
    pub(super) broker: Option<PathBuf>,

    /// In a lab: listen on --broker, for the tallyvm outside to connect the broker to it
    #[arg(long, hide = true, requires = "broker")]
    pub(super) broker_relay: bool,

    /// When to run on an emulated KVM host; auto does so where there is no usable KVM
    #[arg(long, value_name = "WHEN", value_enum, default_value_t = When::Auto)]
    pub(super) lab: When,

    /// The command to run in the guest [default: your shell]
    #[arg(trailing_var_arg = true)]
    pub(crate) command: Vec<OsString>,

    /// Each option that was given, by its long name, with its value if it takes one.
    #[arg(skip)]
    pub(super) typed: Vec<(String, Option<OsString>)>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum When {
    Auto,
    Never,
    Always,
}

impl Args {
    /// Keeps the options as they were typed, for the tallyvm in an automatic lab.
    pub(crate) fn note_typed(&mut self, matches: &clap::ArgMatches) {
        let command = <Self as clap::Args>::augment_args(clap::Command::new("run"));
        for option in command.get_arguments() {
            let id = option.get_id().as_str();
            if let Some(name) = option.get_long()
                && matches.value_source(id) == Some(clap::parser::ValueSource::CommandLine)
            {
                let takes_values = option.get_action().takes_values();
                let typed =
                    |value: &std::ffi::OsStr| (name.into(), takes_values.then(|| value.into()));
                self.typed
                    .extend(matches.get_raw(id).into_iter().flatten().map(typed));
            }
        }
    }

    /// The words that ask another tallyvm for these options, but for the `omitted`.
    pub(crate) fn as_typed(&self, omitted: &[&str]) -> impl Iterator<Item = OsString> {
        let kept = (self.typed.iter()).filter(|(name, _)| !omitted.contains(&&**name));
        kept.map(|(name, value)| match value {
            Some(value) => OsString::from_iter([format!("--{name}=").into(), value.clone()]),
            None => format!("--{name}").into(),
        })
    }

    pub(super) fn vpmu(&self) -> Option<&VpmuOptions> {
        self.vpmu.as_ref()
    }

    pub(super) fn is_paravirt(&self) -> bool {
        self.vpmu()
            .is_some_and(|vpmu| vpmu.model == Some(Model::Paravirt))
    }
}

fn vpmu_help() -> String {
    format!(
        "Give the guest performance counters\n\n{}",
        VpmuOptions::HELP.trim_end()
    )
}

fn default_cpus() -> u8 {
    thread::available_parallelism().map_or(1, |cpus| cpus.get().min(2) as u8)
}

fn parse_cpus(text: &str) -> Result<u8, String> {
    let cpus = text
        .parse()
        .ok()
        .filter(|cpus| (1..=MAX_CPUS).contains(cpus));
    cpus.ok_or_else(|| format!("a guest has 1 to {MAX_CPUS} vCPUs"))
}

/// The guest has the host's accounts, so they are looked up here. A bare number needs none.
pub(crate) fn parse_user(text: &str) -> Result<User, String> {
    let (user, group) = text
        .split_once(':')
        .map_or((text, None), |(u, g)| (u, Some(g)));
    let number = |text: &str| text.parse().ok().filter(|&id| id != u32::MAX);

    let account = match number(user) {
        Some(uid) => unistd::User::from_uid(Uid::from_raw(uid)),
        None => unistd::User::from_name(user),
    };
    let mut value = match (account, number(user)) {
        (Ok(Some(account)), _) => {
            let name = std::ffi::CString::new(account.name).unwrap_or_default();
            let groups = unistd::getgrouplist(&name, account.gid).unwrap_or_default();
            User {
                uid: account.uid.as_raw(),
                gid: account.gid.as_raw(),
                groups: groups.into_iter().map(Gid::as_raw).collect(),
            }
        }
        (_, Some(uid)) => User {
            uid,
            gid: uid,
            groups: Vec::new(),
        },
        _ => return Err("there is no such user; `getent passwd` lists them".into()),
    };
    if let Some(group) = group {
        let by_name = || Some(Group::from_name(group).ok()??.gid.as_raw());
        value.gid = (number(group).or_else(by_name))
            .ok_or("there is no such group; `getent group` lists them")?;
    }
    Ok(value)
}

#[cfg(test)]
pub(super) mod tests {
    use clap::{Args as _, FromArgMatches};

    use super::*;

    pub(in crate::run) fn parse<T: Into<OsString> + Clone>(
        words: impl IntoIterator<Item = T>,
    ) -> Result<Args, clap::Error> {
        let command = Args::augment_args(clap::Command::new("run").no_binary_name(true));
        let matches = command.try_get_matches_from(words)?;
        let mut args = Args::from_arg_matches(&matches)?;
        args.note_typed(&matches);
        Ok(args)
    }

    #[test]
    fn a_bare_vpmu_takes_no_word_from_the_command() {
        for line in ["--vpmu -- perf --cpus 9", "--vpmu perf --cpus 9"] {
            let args = parse(line.split(' ')).unwrap();
            assert!(args.vpmu().is_some());
            assert_eq!(args.command, ["perf", "--cpus", "9"]);
        }
    }

    #[test]
    fn mistakes_are_usage_errors() {
        for line in [
            "--vpum",
            "--vpmu=modle=amd",
            "--cpus 0",
            "--cpus 256",
            "--name ../x",
            "--share a:b",
            "--user no-such-user",
            "--user root:no-such-group",
            "--initrd x -- true",
            "--restore x --cpus 2",
            "--net tap0",
            "--kernel-from-disk",
            "--disk a --kernel-from-disk -- true",
            "-F 99",
            "--off-cpu",
            "--record x -F 99 -c 100000",
        ] {
            assert!(parse(line.split(' ')).is_err(), "{line}");
        }
    }

    #[test]
    fn users_by_name_and_number() {
        let ids = |text| parse_user(text).map(|user| (user.uid, user.gid));
        assert_eq!(ids("root"), Ok((0, 0)));
        assert_eq!(ids("root:7"), Ok((0, 7)));
        assert_eq!(ids("54321"), Ok((54321, 54321)));
        assert_eq!(ids("54321:root"), Ok((54321, 0)));
    }
}
