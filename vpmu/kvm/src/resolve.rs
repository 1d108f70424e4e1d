//! Fits the vPMU that was asked for to the host, and to the tenant's quota.

use vpmu_core::paravirt::MAX_COUNTERS;
use vpmu_core::{Allowance, Layout};
use vpmu_lease::Lease;
use vpmu_lease::protocol::Ask;

use crate::backend::Backend;
use crate::error::Error;
use crate::host;
use crate::options::{Model, OnLoss, Options, SourceKind};

pub(crate) enum Counters {
    Registers(Layout),
    Paravirt(u8),
}

pub(crate) struct Resolved {
    pub(crate) backend: Backend,
    pub(crate) counters: Counters,
    pub(crate) can_trace: bool,
}

impl Resolved {
    /// `None` if the quota has no PMU for it, and it asked for nothing by name.
    pub(crate) fn new(
        options: &Options,
        model: Model,
        lease: Option<&Lease>,
    ) -> Result<Option<Self>, Error> {
        let takes_defaults = (options.model, options.source, options.counters, options.cpu)
            == (None, None, None, None)
            && options.bts != Some(true)
            && !options.lbr
            && options.on_loss == OnLoss::Warn;
        match Self::within_quota(options, model, lease) {
            Err(Error::Quota(why)) if takes_defaults => {
                log::warn!("the guest gets no PMU: {why}");
                Ok(None)
            }
            resolved => resolved.map(Some),
        }
    }

    /// By default the guest gets as many counters as can run at once. Its own perf then does any
    /// multiplexing, and shows it beside each count.
    fn within_quota(options: &Options, model: Model, lease: Option<&Lease>) -> Result<Self, Error> {
        lease.map_or(Ok(()), check_broker)?;
        let terms = lease.map(Lease::terms);
        let allowance = (terms.as_ref())
            .map_or_else(Allowance::default, |terms| terms.allowance(host::vendor()));
        let quota = terms.as_ref().and_then(|terms| terms.limits.counters);
        let quota = quota.map_or(u8::MAX, |quota| quota.try_into().unwrap_or(u8::MAX));

        let most_fixed = match model {
            Model::Registers(vendor) => Layout::new(vendor, 0, |_| true).fixed(),
            Model::Paravirt | Model::Native => 0,
        };
        let wanted = options
            .counters
            .map_or(u8::MAX, |general| general + most_fixed);
        let backend = Backend::choose(
            options.source,
            wanted.min(quota).min(allowance.meters),
            lease,
        )?;
        let meters = if backend.kind() == SourceKind::Hardware {
            allowance.meters
        } else {
            u8::MAX
        };
        let general = |fixed| {
            let at_once = || {
                let free = backend.general_counters(fixed);
                if free == 0 && backend.reserved().is_none() {
                    log::warn!(
                        "the host has no general counter to spare, so the guest's counts may be \
                         estimated or missing; end the host's other users of perf, or take source=clock"
                    );
                }
                free.min(meters.saturating_sub(fixed))
            };
            options.counters.unwrap_or_else(at_once)
        };
        let take = |wanted| match lease {
            Some(lease) => take(lease, options, wanted),
            None => Ok(wanted),
        };
        let counters = match model {
            Model::Registers(vendor) => {
                let shown = |kind| backend.shows(kind) && allowance.allows(kind);
                let general = general(Layout::new(vendor, 0, shown).fixed());
                let mut layout = Layout::new(vendor, general, shown);
                if let (Some(reserved @ 1..), None) = (backend.reserved(), options.counters) {
                    layout = layout.within(reserved, general);
                }
                let size = take(layout.general() + layout.fixed())?;
                Counters::Registers(layout.within(size, options.counters.unwrap_or(0)))
            }
            _ => Counters::Paravirt(take(general(0).clamp(1, MAX_COUNTERS))?),
        };
        Ok(Self {
            can_trace: options.bts != Some(false) && allowance.branch_trace,
            backend,
            counters,
        })
    }
}

pub(crate) fn check_broker(lease: &Lease) -> Result<(), Error> {
    let is_down = || Error::Quota("this host's broker is down; start `tallyvm broker`".into());
    lease.is_connected().then_some(()).ok_or_else(is_down)
}

/// Says how many counters the guest may be shown.
pub(crate) fn take(lease: &Lease, options: &Options, wanted: u8) -> Result<u8, Error> {
    let ask = Ask {
        least: options.counters.unwrap_or(0),
        needs_bts: options.bts == Some(true) || options.lbr,
        wanted,
        ..Ask::default()
    };
    let size = lease
        .take(ask)
        .map_err(|error| Error::Quota(error.to_string()))?;
    let terms = lease.terms();
    if size == 0 {
        return Err(Error::Quota(format!(
            "{}'s quota is counters = 0",
            terms.tenant
        )));
    }
    if let Some(why) = &terms.shortfall {
        log::warn!("the guest's counters stand still: {why}");
    }
    Ok(size)
}
