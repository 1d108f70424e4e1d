//! `tallyvm count`.

use std::fs;

use serde_json::Value;
use tallyvm_tests::{Guest, host};

use crate::exact;

/// Labs of different CPUs have different environments, and programs look through those.
const COUNT: &str =
    "env -i PATH=\"$PATH\" HOME=\"$HOME\" TALLYVM_LAB=\"$TALLYVM_LAB\" tallyvm count";
const ALL: &str = "instructions,branches,conditional-branches,taken-branches,calls,returns";

/// Runs scripts in a folder that has `lopsided`.
struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.sh("cp $WORKLOADS/lopsided $WORKLOADS/loop .");
        folder
    }

    fn try_sh(&self, script: &str) -> (i32, String) {
        host::try_sh(&format!("cd {}; set -e; {script}", self.0.path().display()))
    }

    fn sh(&self, script: &str) -> String {
        let (status, text) = self.try_sh(script);
        assert_eq!(status, 0, "{script}\n{text}");
        text
    }

    fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.0.path().join(name)).unwrap()).unwrap()
    }
}

fn own(report: &Value, test: impl Fn(&Value) -> bool) -> &Value {
    let mut functions = report["functions"].as_array().unwrap().iter();
    &functions.find(|function| test(function)).unwrap()["self"]
}

pub(crate) fn a_regression_fails_and_is_named() {
    let folder = Folder::new();
    let script = |work| format!("-- sh -c './loop; ./lopsided {work}'");
    folder.sh(&format!(
        "{COUNT} -e {ALL} --format json -o before.json {}",
        script(0)
    ));
    let report = folder.json("before.json");
    for (event, total) in report["total"].as_object().unwrap() {
        let functions = report["functions"].as_array().unwrap().iter();
        let sum: u64 = functions
            .map(|it| it["self"][event].as_u64().unwrap())
            .sum();
        assert_eq!(total, sum, "{event}");
    }
    let in_loop = own(&report, |it| {
        it["object"].as_str().unwrap().ends_with("/loop")
    });
    let counts = Vec::from_iter(ALL.split(',').map(|event| in_loop[event].as_u64().unwrap()));
    assert_eq!(counts, [2_000_004, 1_000_000, 1_000_000, 999_999, 0, 0]);
    assert_eq!(own(&report, |it| it["name"] == "main")["calls"], 400_002);

    // It has about 2% more instructions.
    let (status, said) = folder.try_sh(&format!(
        "{COUNT} --baseline before.json --threshold 1 -o text {}",
        script(1)
    ));
    let mut lines = said
        .lines()
        .skip_while(|line| !line.contains("in the baseline"));
    println!("{}", lines.next().expect(&said));
    assert!(
        status == 1 && lines.next().unwrap().ends_with("seldom (lopsided)"),
        "{said}"
    );
}

/// It prints the total, which is the same on each host of a vendor.
pub(crate) fn ten_runs_agree() {
    let folder = Folder::new();
    let totals = [(); 10].map(|()| {
        folder.sh(&format!(
            "{COUNT} --format json -o report.json -- ./lopsided"
        ));
        let report = folder.json("report.json");
        report["total"]["instructions"].as_u64().unwrap()
    });
    println!("{totals:?}");
    assert_eq!(totals, [totals[0]; 10]);
}

/// Its translations count branches in another way.
pub(crate) fn the_guests_counters_stay_exact() {
    let mut guest = Guest::boot_by("tallyvm count", "--vpmu=source=exact");
    exact::the_loop_is_exact(&mut guest);
    exact::each_kind_of_branch_is_counted(&mut guest);
}

pub(crate) fn other_tools_read_its_files() {
    let folder = Folder::new();
    let annotated = folder.sh(&format!(
        "{COUNT} --format callgrind -o out -- ./lopsided; callgrind_annotate out"
    ));
    assert!(
        annotated.contains("PROGRAM TOTALS") && annotated.contains(":often"),
        "{annotated}"
    );

    let said = folder.sh(&format!(
        "{COUNT} --format bolt -o counted -- ./lopsided
         PATH=/usr/lib/llvm-19/bin:$PATH
         perf2bolt -pa -p counted -o profile lopsided
         llvm-bolt lopsided -o bolted -data profile -reorder-blocks=ext-tsp -reorder-functions=hfsort
         test $(./bolted) = $(./lopsided)
         awk '$2 == \"main\" && $5 ~ /often|seldom/ {{ calls += $8 }} END {{ print \"calls\", calls }}' profile"
    ));
    assert!(
        said.contains("reordering modified layout")
            && said.contains("disassembled function contents: 0 ")
            && said.ends_with("calls 400000\n"),
        "{said}"
    );

    let profile = folder.sh(&format!(
        "{COUNT} --format llvm -o counted -- ./lopsided
         llvm-profgen-14 --unsymbolized-profile counted --binary lopsided --format text --output -"
    ));
    let entries = |name| {
        let line = profile
            .lines()
            .find(|line| line.starts_with(name))
            .expect(&profile);
        line.rsplit(':').next().unwrap().parse::<u64>().unwrap()
    };
    assert_eq!(entries("often:") + entries("seldom:"), 400_000);
}
