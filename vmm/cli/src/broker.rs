//! `tallyvm broker`: rations this host's PMU among tenants.

use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use vpmu_broker::{Config, EtcdConfig};

use crate::places;
use crate::units::parse_time;

/// etcd would lengthen a shorter one, and we could not renew it in time.
const SHORTEST_LEASE: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The tenants and their limits; SIGHUP reads it again
    #[arg(long, value_name = "FILE")]
    policy: PathBuf,

    /// Only check the policy and the store; exit with 1 if a start would refuse either
    #[arg(long)]
    check: bool,

    /// Where to listen [default: /run/tallyvm-broker/socket for root, else in --state's default]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,

    /// A folder for the store and the audit log [default: /var/lib/tallyvm for root, else ~/.local/state/tallyvm]
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,

    /// Share policy, grants and usage with a fleet, through these comma-separated members of etcd
    #[arg(long, value_name = "URLS", value_delimiter = ',', value_parser = parse_url)]
    etcd: Vec<String>,

    /// The authority that signed etcd's certificates
    #[arg(long, value_name = "PEM", requires = "etcd")]
    etcd_ca: Option<PathBuf>,

    /// This broker's certificate, for etcd
    #[arg(long, value_name = "PEM", requires_all = ["etcd_ca", "etcd_key"])]
    etcd_cert: Option<PathBuf>,

    /// That certificate's key
    #[arg(long, value_name = "PEM", requires = "etcd_cert")]
    etcd_key: Option<PathBuf>,

    /// How long a silent host keeps its grants; give all brokers the same
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse_lease)]
    etcd_lease: Duration,

    /// Serve Prometheus at HOST:PORT, or at PORT on loopback
    #[arg(long, value_name = "ADDRESS", value_parser = parse_address)]
    metrics: Option<SocketAddr>,
}

fn parse_url(text: &str) -> Result<String, &'static str> {
    let url = text.trim().trim_end_matches('/').to_ascii_lowercase();
    let is_url = url.starts_with("http://") || url.starts_with("https://");
    is_url
        .then_some(url)
        .ok_or("a member's URL is like https://HOST:2379")
}

fn parse_lease(text: &str) -> Result<Duration, &'static str> {
    let seconds = Duration::from_secs(parse_time(text)?.as_secs());
    let is_sensible = (SHORTEST_LEASE..=Duration::from_secs(3600)).contains(&seconds);
    is_sensible
        .then_some(seconds)
        .ok_or("a lease lasts from 3s to 1h")
}

fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    match text.trim_start_matches(':').parse() {
        Ok(port) => Ok((Ipv4Addr::LOCALHOST, port).into()),
        Err(_) => (text
            .to_socket_addrs()
            .ok()
            .and_then(|mut found| found.next()))
        .ok_or("an address is like 127.0.0.1:9464, or only a port"),
    }
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let state = args.state.map_or_else(places::broker_state, Ok)?;
    if args.check {
        writeln!(
            io::stdout(),
            "{}",
            vpmu_broker::check(&args.policy, &state)?
        )?;
        return Ok(ExitCode::SUCCESS);
    }
    vpmu_broker::run(Config {
        policy: args.policy,
        socket: args.socket.map_or_else(places::own_broker_socket, Ok)?,
        state,
        metrics: args.metrics,
        etcd: (!args.etcd.is_empty()).then(|| EtcdConfig {
            urls: args.etcd,
            ca: args.etcd_ca,
            identity: args.etcd_cert.zip(args.etcd_key),
            lease: args.etcd_lease,
        }),
    })?;
    Ok(ExitCode::SUCCESS)
}
