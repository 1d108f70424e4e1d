//! `tallyvm quota`: shows and changes tenants' limits, and shows what they have used.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{bail, ensure};
use serde_json::{Value, json};
use vpmu_lease::protocol::{
    ExtraReply, ExtraRequest, PolicyView, Reply, Request, UsageView, VmView,
};
use vpmu_lease::{Connection, Usage};

use crate::table::table;
use crate::{places, process, text};

const JSON_VERSION: u32 = 1;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,

    /// The broker's socket [default: the host's]
    #[arg(long, value_name = "SOCKET", global = true)]
    broker: Option<PathBuf>,

    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show each tenant's limits
    List {
        /// Only this tenant's
        tenant: Option<String>,
    },
    /// Show what each tenant has used
    Usage {
        /// Only this tenant
        tenant: Option<String>,
        /// Show each VM on this host, since the broker started
        #[arg(long)]
        by_vm: bool,
    },
    /// Override keys of the policy file for one tenant
    Set {
        /// Whose limits
        tenant: String,
        /// A key of the policy file. With no value, the file's is in force again
        #[arg(value_name = "KEY=VALUE", required = true, value_parser = parse_pair)]
        values: Vec<(String, String)>,
    },
}

fn parse_pair(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text
        .split_once('=')
        .ok_or("write it as KEY=VALUE, as in counters=2")?;
    Ok((key.into(), value.into()))
}

/// They may exist on another of the fleet's hosts, so that is no error.
fn warn_of_strangers((key, names): &(String, String)) {
    let exists: fn(&str) -> bool = match &*key.trim().to_ascii_lowercase() {
        "users" => |name| matches!(nix::unistd::User::from_name(name), Ok(Some(_))),
        "groups" => |name| matches!(nix::unistd::Group::from_name(name), Ok(Some(_))),
        _ => return,
    };
    let names = names
        .split(',')
        .map(|name| name.trim_matches([' ', '"', '\'', '[', ']']));
    for name in
        names.filter(|name| !name.is_empty() && name.parse::<u32>().is_err() && !exists(name))
    {
        log::warn!("{name:?} is none of this host's {key}; separate names by commas");
    }
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let socket = args.broker.map_or_else(places::usual_broker, Ok)?;
    let connect = || Ok(Connection::new(Connection::dial(&socket)?)?);
    let failed = |error| places::broker_failure(&socket, error);
    let call = |request| {
        connect()
            .and_then(|mut it| it.call(&request))
            .map_err(failed)
    };
    let (request, only, is_by_vm) = match args.action {
        Action::List { tenant } => (Request::List, tenant, false),
        Action::Usage { tenant, by_vm } => (Request::Usage, tenant, by_vm),
        Action::Set { tenant, values } => {
            let only = Some(tenant.clone());
            values.iter().for_each(warn_of_strangers);
            call(Request::Set { tenant, values })?;
            (Request::List, only, false)
        }
    };
    let mut reply = call(request)?;
    match &mut reply {
        Reply::Policy(policy) => narrow(&mut policy.tenants, only)?,
        Reply::Usage { tenants } => narrow(tenants, only)?,
        _ => {}
    }
    if let (Reply::Usage { tenants: chosen }, true) = (&reply, is_by_vm) {
        let reply = connect().and_then(|mut it| it.call_extra(&ExtraRequest::UsageByVm));
        let ExtraReply::UsageByVm { mut tenants } = reply.map_err(failed)? else {
            bail!(vpmu_lease::Error::Unexpected);
        };
        tenants.retain(|name, _| chosen.contains_key(name));
        process::print(&match args.json {
            true => text::json(&vms_json(&tenants))?,
            false => vms_table(&tenants),
        })?;
        return Ok(ExitCode::SUCCESS);
    }
    process::print(&match (reply, args.json) {
        (Reply::Policy(policy), false) => limits_table(&policy),
        (Reply::Policy(PolicyView { host, tenants }), true) => {
            text::json(&json!({ "version": JSON_VERSION, "host": host, "tenants": tenants }))?
        }
        (Reply::Usage { tenants }, false) => usage_table(&tenants),
        (Reply::Usage { tenants }, true) => text::json(&usage_json(&tenants))?,
        _ => bail!(vpmu_lease::Error::Unexpected),
    })?;
    Ok(ExitCode::SUCCESS)
}

fn narrow<T>(tenants: &mut BTreeMap<String, T>, only: Option<String>) -> anyhow::Result<()> {
    if let Some(only) = only {
        tenants.retain(|name, _| name.eq_ignore_ascii_case(only.trim()));
        ensure!(
            !tenants.is_empty(),
            "you may see no tenant named {only:?}; `tallyvm quota list` shows those that you may"
        );
    }
    Ok(())
}

fn limit(limit: Option<impl ToString>) -> String {
    limit.map_or("-".into(), |limit| limit.to_string())
}

fn limits_table(PolicyView { host, tenants }: &PolicyView) -> String {
    let rows = tenants.iter().map(|(name, tenant)| {
        let limits = &tenant.limits;
        let cell = |keys: &[&str], text: String| match tenant
            .overridden
            .iter()
            .any(|key| keys.contains(&&**key))
        {
            true => text + "*",
            false => text,
        };
        let groups = tenant.groups.iter().map(|group| format!("@{group}"));
        let who = Vec::from_iter(tenant.users.iter().cloned().chain(groups)).join(",");
        [
            name.clone(),
            cell(
                &["users", "groups"],
                if who.is_empty() { "root".into() } else { who },
            ),
            cell(&["counters"], limit(limits.counters)),
            cell(&["samples_per_second"], limit(limits.samples_per_second)),
            cell(&["weight"], limits.weight.to_string()),
            cell(&["fleet_counters"], limit(limits.fleet_counters)),
            cell(
                &["counter_hours_per_day"],
                limit(limits.counter_hours_per_day),
            ),
            cell(&["bts"], limits.bts.to_string()),
            cell(&["introspect"], limits.introspect.to_string()),
            cell(&["events"], limits.events.to_string()),
        ]
    });
    let headings = [
        "TENANT",
        "USERS",
        ">COUNTERS",
        ">SAMPLES/S",
        ">WEIGHT",
        ">FLEET",
        ">HOURS/DAY",
        "BTS",
        "INTROSPECT",
        "EVENTS",
    ];
    format!(
        "{}\nThis host: counters {}, samples_per_second {}.\n- is no limit, and * is from `quota set`.\n",
        table(headings, rows),
        limit(host.counters),
        limit(host.samples_per_second),
    )
}

fn seconds(usage: Usage) -> f64 {
    usage.counter_microseconds as f64 / 1e6
}

fn usage_table(tenants: &BTreeMap<String, UsageView>) -> String {
    let rows = tenants.iter().map(|(name, view)| {
        [
            name.clone(),
            view.leases.to_string(),
            view.counters.to_string(),
            format!("{:.1}", seconds(view.total)),
            format!("{:.1}", seconds(view.today)),
            view.total.samples.to_string(),
            view.total.drops.to_string(),
            view.total.denials.to_string(),
        ]
    });
    let headings = [
        "TENANT",
        ">VMS",
        ">COUNTERS",
        ">COUNTER-SECONDS",
        ">TODAY",
        ">SAMPLES",
        ">DROPS",
        ">DENIALS",
    ];
    table(headings, rows)
}

type VmsByTenant = BTreeMap<String, BTreeMap<String, VmView>>;

fn each_vm(tenants: &VmsByTenant) -> impl Iterator<Item = (&String, &String, &VmView)> {
    (tenants.iter()).flat_map(|(tenant, vms)| vms.iter().map(move |(vm, view)| (tenant, vm, view)))
}

fn vms_table(tenants: &VmsByTenant) -> String {
    let rows = each_vm(tenants).map(|(tenant, vm, view)| {
        [
            tenant.clone(),
            vm.clone(),
            if view.is_running { "running" } else { "ended" }.into(),
            view.counters.to_string(),
            format!("{:.1}", seconds(view.total)),
            view.total.samples.to_string(),
            view.total.drops.to_string(),
            view.total.denials.to_string(),
        ]
    });
    let headings = [
        "TENANT",
        "VM",
        "STATE",
        ">COUNTERS",
        ">COUNTER-SECONDS",
        ">SAMPLES",
        ">DROPS",
        ">DENIALS",
    ];
    table(headings, rows)
}

fn vms_json(tenants: &VmsByTenant) -> Value {
    let vms = each_vm(tenants).map(|(tenant, name, view)| {
        let mut vm = figures(view.total);
        (vm["tenant"], vm["name"]) = (json!(tenant), json!(name));
        (vm["running"], vm["counters"]) = (view.is_running.into(), view.counters.into());
        vm
    });
    json!({ "version": JSON_VERSION, "vms": Value::from_iter(vms) })
}

fn figures(usage: Usage) -> Value {
    json!({
        "counter_seconds": seconds(usage),
        "samples": usage.samples,
        "drops": usage.drops,
        "denials": usage.denials,
    })
}

fn usage_json(tenants: &BTreeMap<String, UsageView>) -> Value {
    let tenants = tenants.iter().map(|(name, view)| {
        let mut tenant = figures(view.total);
        tenant["today"] = figures(view.today);
        tenant["vms"] = view.leases.into();
        tenant["counters"] = view.counters.into();
        (name.clone(), tenant)
    });
    json!({ "version": JSON_VERSION, "tenants": Value::Object(tenants.collect()) })
}
