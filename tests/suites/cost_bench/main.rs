//! What each vPMU costs, beside KVM's own under QEMU. `docs/cost.md` has the method.
//!
//! `TALLYVM_BENCH` may list the only subjects and kinds of work to measure, as in `qemu,amd,sample`.

#![allow(clippy::unwrap_used)]

mod figure;
mod subject;

use std::collections::{HashMap, HashSet};
use std::process::ExitCode;
use std::{env, fs};

use serde_json::{Map, Value, json};
use tallyvm_images::lab::Flavour;
use tallyvm_images::{Cache, Kernel, initramfs};
use tallyvm_tests::host::{self, Setting};
use tallyvm_tests::perf::RECORD;
use tallyvm_tests::profile::Watcher;
use tallyvm_tests::{BENCH_FOLDER, Needs, Place, cpu, run_suite, tests};

use figure::Figure;
use subject::{Cost, Subject};

const PEER: &str = "qemu";
const MEDIATED: &str = "mediated";
const SUBJECTS: [&str; 18] = [
    PEER,
    "off",
    "native",
    "intel",
    "amd",
    "paravirt",
    "intel+kmod",
    "amd+kmod",
    "paravirt+kmod",
    "intel+lbr",
    "amd+lbr",
    "paravirt+lbr",
    "intel+lbr+kmod",
    "amd+lbr+kmod",
    "paravirt+lbr+kmod",
    "8-vcpus",
    "profiler",
    // Last, since it shuts the others out.
    MEDIATED,
];
const STAT: &str = "perf stat -o /dev/null -e cycles,instructions,branches,branch-misses";
/// Of the host's profiler, in millions of instructions.
const HOST_PERIOD: f64 = 2.0;
/// Sizes then differ by a second, in which the recorder does all its periodic work.
const HOST_SPINS: u64 = 333;

struct Work {
    name: &'static str,
    tool: String,
    /// What is done under the tool, and what without it for comparison.
    work: [&'static str; 2],
}

fn works(stacks: &str) -> [Work; 5] {
    let work = |name, tool: &str, work| Work {
        tool: tool.into(),
        name,
        work,
    };
    let ten = "cycles:u,instructions:u,branches:u,branch-misses:u,cycles:k,instructions:k,\
               branches:k,branch-misses:k,cycles,instructions";
    [
        work("switch", STAT, ["switch"; 2]),
        work(
            "switch-away",
            &format!("{STAT} --no-inherit"),
            ["switch"; 2],
        ),
        work(
            "sample",
            &format!("{RECORD} -e instructions:u -c 1000003 {stacks}"),
            ["spin"; 2],
        ),
        work("read", "", ["read", "read-clock"]),
        work(
            "multiplex",
            &format!("{RECORD} -e {ten} -c 20000003"),
            ["spin"; 2],
        ),
    ]
}

/// Whether `name`, one of `all`, is to be measured.
fn is_chosen(name: &str, all: &[&str]) -> bool {
    let chosen = env::var("TALLYVM_BENCH").unwrap_or_default();
    let mut chosen = chosen
        .split(',')
        .filter(|word| all.contains(word))
        .peekable();
    chosen.peek().is_none() || chosen.any(|word| word == name)
}

fn main() -> ExitCode {
    run_suite(Place::WideBenchmark, || {
        // A lab could not fetch the headers.
        let cache = Cache::open().unwrap();
        initramfs::build_for_paravirt(&cache, &Kernel::find_default(&cache).unwrap()).unwrap();
        tests![Needs::Counters: costs]
    })
}

#[derive(Default)]
struct Results {
    json: Map<String, Value>,
    /// By work.
    peer: HashMap<String, Cost>,
}

impl Results {
    fn add(&mut self, subject: &str, work: &str, costs: &[Cost]) {
        let figure = Figure::of(costs);
        if subject == PEER {
            self.peer.insert(work.into(), figure.median);
        }
        let peer = self.peer.get(work);
        println!("{subject:14} {work:12} {}", figure.row(peer));
        self.json.entry(subject).or_insert(json!({}))[work] = figure.json(peer);
    }
}

/// Switches a lab's KVM to its mediated vPMU, and says whether this host's has that on.
fn mediate() -> bool {
    let parameter = format!(
        "/sys/module/kvm_{}/parameters/enable_mediated_pmu",
        cpu::own_model()
    );
    if Flavour::current().is_some() && fs::exists(parameter).unwrap() {
        host::reload_kvm("enable_mediated_pmu=1");
    }
    vpmu_perf::is_kvms_vpmu_mediated()
}

fn costs() {
    let has_global_control = fs::read_to_string("/proc/cpuinfo")
        .unwrap()
        .contains("perfmon_v2");
    let pmu = match has_global_control {
        _ if cpu::is_intel() => "intel",
        true => "perfmon-v2",
        false => "no-perfmon-v2",
    };
    let name = format!(
        "{pmu}-linux-{}",
        host::sh("uname -r | cut -d. -f1,2").trim()
    );
    println!(
        "\nThe extra cost of one unit, on a host with {name}\n{:28}{}",
        "",
        Figure::HEADINGS
    );

    let (mut results, mut launched) = (Results::default(), HashSet::new());
    for subject in SUBJECTS
        .into_iter()
        .filter(|subject| is_chosen(subject, &SUBJECTS))
    {
        let (model, wants_module) = subject
            .strip_suffix("+kmod")
            .map_or((subject, false), |model| (model, true));
        let (model, lbr) =
            (model.strip_suffix("+lbr")).map_or((model, "off"), |model| (model, "on"));
        if wants_module && !host::has_module() {
            println!("{subject:14} skipped: the host's module is not loaded");
            continue;
        }
        if subject == MEDIATED && !mediate() {
            println!("{subject:14} skipped: KVM has no mediated vPMU here");
            continue;
        }
        let _all = (wants_module && Flavour::current().is_some()).then(|| Setting::reservation(6));
        let hide = "unshare --mount sh -c 'mount --bind /dev/null /dev/vpmu-host; exec \"$@\"' -";
        let run = format!(
            "{} tallyvm run --name bench",
            if host::has_module() && !wants_module {
                hide
            } else {
                ""
            }
        );
        let vmm = match model {
            PEER => "tallyvm lab --peer --cpus 1 --memory 1G".into(),
            "off" | "profiler" => format!("{run} --cpus 1"),
            "8-vcpus" => format!("{run} --cpus 8 --vpmu=model=amd"),
            "native" | MEDIATED => format!("{run} --cpus 1 --vpmu=model=native"),
            "intel" => format!("{run} --cpus 1 --vpmu=model=intel,counters=4,lbr={lbr}"),
            _ => format!("{run} --cpus 1 --vpmu=model={model},counters=6,lbr={lbr}"),
        };
        let vmm = format!("{vmm} 2>/dev/null");
        // Building an initramfs is no part of a launch, nor is reading files for the first time.
        if launched.insert([PEER, "paravirt"].map(|special| model == special)) {
            drop(Subject::boot(&vmm, false));
        }
        measure(subject, &vmm, &mut results);
    }
    let report = json!({ "version": 1, "host": name, "emulated": Flavour::current().is_some(), "subjects": results.json });
    let path = format!("{BENCH_FOLDER}/costs-{name}.json");
    fs::write(&path, serde_json::to_string_pretty(&report).unwrap()).unwrap();
    println!("The same is in {path}");
}

fn measure(name: &str, vmm: &str, results: &mut Results) {
    // These need the whole PMU.
    let has_counter = name != MEDIATED && !name.ends_with("+kmod");
    let mut subject = Subject::boot(
        vmm,
        has_counter || Flavour::current().is_none() && name != MEDIATED,
    );
    if name == "profiler" {
        let plain = Figure::of(&subject.measure("", "spin")).median;
        let period = (HOST_PERIOD * 1e6) as u64 + 3;
        let _recorder = Watcher::record(&format!("bench -e instructions -c {period}"));
        // The recorder reads the guest's kernel and programs first, which is no part of a sample.
        subject.measure("", "spin");
        let costs = subject.measure_from("", "spin", HOST_SPINS).into_iter();
        let per_sample = costs.map(|cost| (cost - plain) / (1.0 / HOST_PERIOD));
        return results.add(name, "host-sample", &Vec::from_iter(per_sample));
    }

    let mut plain = HashMap::new();
    let works = works(if name.contains("+lbr") {
        "-j any,u"
    } else {
        ""
    });
    let names = works.each_ref().map(|work| work.name);
    let has = |work: &Work| match name {
        "off" => work.name == "switch",
        "8-vcpus" => work.name == "read",
        _ if name.contains("+lbr") => work.name == "sample",
        _ => true,
    };
    for work in works
        .iter()
        .filter(|work| has(work) && is_chosen(work.name, &names))
    {
        let [counted, compared] = work.work;
        if work.name == "multiplex" && Flavour::current().is_some() {
            subject.free_counter();
        }
        let plain = (plain.entry(compared)).or_insert_with(|| subject.measure("", compared));
        if work.name == "switch" {
            results.add(name, "unused", plain);
        }
        if name != "off" {
            let plain = Figure::of(plain).median;
            let extra = (subject.measure(&work.tool, counted))
                .into_iter()
                .map(|cost| cost - plain);
            // A VMM that holds an interrupt back must not look the cheaper for it.
            let per_sample = |cost: Cost| {
                if work.name == "sample" {
                    cost / cost.nmis
                } else {
                    cost
                }
            };
            results.add(name, work.name, &Vec::from_iter(extra.map(per_sample)));
        }
    }
    let launch = Cost {
        exits: f64::NAN,
        user_exits: f64::NAN,
        ..subject.launch
    };
    results.add(name, "launch", &[launch; 2]);
    if name == "amd" {
        let of = |name| {
            Vec::from_iter(
                host::helpers(subject.pid(), name)
                    .into_iter()
                    .map(own_memory),
            )
        };
        let memory = json!({
            "vmm": own_memory(subject.pid()),
            "file_servers": of("tallyvm-share"),
            "profiler": of("tallyvm-profiler"),
        });
        println!("{name:14} KiB beyond guest RAM: {memory}");
        results.json[name]["memory_kib"] = memory;
    }
}

/// What is resident, but for the guest's RAM, which is shared memory.
fn own_memory(pid: u32) -> Value {
    let [private, mapped] =
        ["RssAnon", "RssFile"].map(|field| host::status(format!("/proc/{pid}"), field));
    json!({ "private": private, "mapped_files": mapped })
}
