//! What `tallyvm quota` asks.

use std::time::Duration;

use vpmu_lease::protocol::{ExtraReply, PolicyView, Reply, TenantView, UsageView};

use crate::audit::Entry;
use crate::broker::Broker;
use crate::caller::Caller;
use crate::ledger::today;

fn may_see(caller: &Caller, tenant: Option<&TenantView>) -> bool {
    caller.is_administrator() || tenant.is_some_and(|tenant| caller.may_act_for(tenant))
}

pub(super) fn list(broker: &Broker, caller: &Caller) -> Reply {
    let policy = &broker.book.borrow().rules.policy;
    let tenants = policy
        .tenants
        .iter()
        .filter(|(_, tenant)| may_see(caller, Some(tenant)));
    Reply::Policy(PolicyView {
        host: policy.host,
        tenants: tenants
            .map(|(name, tenant)| (name.clone(), tenant.clone()))
            .collect(),
    })
}

/// Tenants that have left the policy keep their totals.
pub(super) async fn usage(broker: &Broker, caller: &Caller) -> Result<Reply, String> {
    broker
        .read_usage(None)
        .await
        .map_err(|error| error.to_string())?;
    let (book, day) = (broker.book.borrow(), today());
    let (policy, ledger) = (&book.rules.policy, &book.rules.ledger);
    let names = (policy.tenants.keys().chain(ledger.here.keys())).chain(ledger.elsewhere.keys());
    let view = |name: &String| {
        let (account, (leases, counters)) = (ledger.account(name, day), book.held_by(name));
        let (total, today) = (account.total, account.on(day));
        (
            name.clone(),
            UsageView {
                total,
                today,
                leases,
                counters,
            },
        )
    };
    let tenants = names.filter(|name| may_see(caller, policy.tenants.get(*name)));
    let tenants = tenants.map(view).collect();
    Ok(Reply::Usage { tenants })
}

pub(super) fn usage_by_vm(broker: &Broker, caller: &Caller) -> ExtraReply {
    let book = broker.book.borrow();
    let names =
        (book.holdings.keys()).filter(|it| may_see(caller, book.rules.policy.tenants.get(*it)));
    let tenants = names.map(|name| (name.clone(), book.vms_of(name, Duration::MAX)));
    ExtraReply::UsageByVm {
        tenants: tenants.collect(),
    }
}

pub(super) async fn set(
    broker: &Broker,
    caller: &Caller,
    tenant: &str,
    values: &[(String, String)],
) -> Result<Reply, String> {
    if !caller.is_administrator() {
        let why = "only root or the broker's own user may change the policy; use sudo";
        return Err(broker.deny(caller.uid, None, None, why.into()));
    }
    let change = broker.change_policy(None, |source| source.set(tenant, values));
    change.await.map_err(|error| error.to_string())?;
    let values = values.iter().map(|(key, value)| format!("{key}={value}"));
    broker.audit.borrow_mut().record(Entry {
        event: "policy",
        uid: caller.uid,
        tenant: Some(&tenant.to_ascii_lowercase()),
        vm: None,
        detail: &Vec::from_iter(values).join(" "),
    });
    Ok(Reply::Done)
}
