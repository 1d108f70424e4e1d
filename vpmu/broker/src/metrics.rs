//! Serves this host's totals to Prometheus.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use prometheus::{CounterVec, GaugeVec, Opts, Registry, TEXT_FORMAT, TextEncoder};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use vpmu_lease::Usage;

use crate::book::Book;
use crate::broker::Broker;

const MOST_CLIENTS: usize = 64;
const LONGEST_REQUEST: usize = 8 << 10;
const TIMEOUT: Duration = Duration::from_secs(5);
/// How long a VM that has ended stays, so that its last totals are scraped.
const AFTER_THE_END: Duration = Duration::from_secs(300);

type Total = (&'static str, &'static str, fn(Usage) -> f64);

#[rustfmt::skip]
const TOTALS: [Total; 4] = [
    ("run_seconds_total", "Time for which the tenant's counters ran, added up.", |it| it.counter_microseconds as f64 / 1e6),
    ("samples_total", "Overflow interrupts sent to the tenant's guests.", |it| it.samples as f64),
    ("drops_total", "Overflow interrupts that a limit held back.", |it| it.drops as f64),
    ("denials_total", "Refused VMs, events, counters, traces and profilers.", |it| it.denials as f64),
];

pub(crate) async fn serve(broker: Rc<Broker>, listener: TcpListener) {
    let clients = Arc::new(Semaphore::new(MOST_CLIENTS));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        if let Ok(seat) = clients.clone().try_acquire_owned() {
            let broker = broker.clone();
            spawn_local(async move {
                let _ = timeout(TIMEOUT, answer(&broker, stream)).await;
                drop(seat);
            });
        }
    }
}

async fn answer(broker: &Broker, mut stream: TcpStream) -> Option<()> {
    let mut bytes = Vec::with_capacity(LONGEST_REQUEST);
    let is_for_us = loop {
        if bytes.len() >= LONGEST_REQUEST || stream.read_buf(&mut bytes).await.ok()? == 0 {
            return None;
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        if request.parse(&bytes).ok()?.is_complete() {
            break request.method == Some("GET")
                && request.path?.split('?').next() == Some("/metrics");
        }
    };
    let (status, body) = match is_for_us {
        true => ("200 OK", render(&broker.book.borrow()).ok()?),
        false => ("404 Not Found", "Try GET /metrics\n".into()),
    };
    let length = body.len();
    let head =
        format!("Content-Type: {TEXT_FORMAT}\r\nContent-Length: {length}\r\nConnection: close");
    let response = format!("HTTP/1.1 {status}\r\n{head}\r\n\r\n{body}");
    stream.write_all(response.as_bytes()).await.ok()
}

fn render(book: &Book) -> prometheus::Result<String> {
    let registry = Registry::new_custom(Some("tallyvm_vpmu".into()), None)?;
    let tenants = || book.rules.policy.tenants.keys();
    for (name, help, value) in TOTALS {
        let family = CounterVec::new(Opts::new(name, help), &["tenant"])?;
        for tenant in tenants() {
            let account = book
                .rules
                .ledger
                .here
                .get(tenant)
                .copied()
                .unwrap_or_default();
            family
                .with_label_values(&[tenant])
                .inc_by(value(account.total));
        }
        registry.register(Box::new(family))?;
    }
    let leases = GaugeVec::new(Opts::new("leases", "The tenant's VMs."), &["tenant"])?;
    let counters = GaugeVec::new(
        Opts::new("slots", "Their counters times their vCPUs."),
        &["tenant"],
    )?;
    for tenant in tenants() {
        let held = book.held_by(tenant);
        leases.with_label_values(&[tenant]).set(held.0.into());
        counters.with_label_values(&[tenant]).set(held.1.into());
    }
    registry.register(Box::new(leases))?;
    registry.register(Box::new(counters))?;
    add_vms(book, &registry)?;
    TextEncoder::new().encode_to_string(&registry.gather())
}

/// They are families of their own, so that a sum over the tenants' counts nothing twice.
fn add_vms(book: &Book, registry: &Registry) -> prometheus::Result<()> {
    const LABELS: &[&str] = &["tenant", "vm"];
    let vms = Vec::from_iter(book.holdings.keys().flat_map(|tenant| {
        let vms = book.vms_of(tenant, AFTER_THE_END).into_iter();
        vms.map(|(name, view)| ([tenant.clone(), name], view))
    }));
    for (name, help, value) in TOTALS {
        let options = Opts::new(format!("vm_{name}"), format!("{help} By VM."));
        let family = CounterVec::new(options, LABELS)?;
        for (labels, view) in &vms {
            family.with_label_values(labels).inc_by(value(view.total));
        }
        registry.register(Box::new(family))?;
    }
    let slots = GaugeVec::new(
        Opts::new("vm_slots", "A VM's counters times its vCPUs."),
        LABELS,
    )?;
    for (labels, view) in &vms {
        slots.with_label_values(labels).set(view.counters.into());
    }
    registry.register(Box::new(slots))
}
