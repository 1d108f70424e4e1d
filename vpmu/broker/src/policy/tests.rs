use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use vpmu_lease::{Events, Introspect, Tier};

use super::file::decode;
use super::*;

const FILE: &str = include_str!("../../fixtures/policy-v1.toml");

fn source(file: &str) -> Source {
    Source::of(file.into())
}

fn complaint(file: &str) -> String {
    source(file).compile().unwrap_err().to_string()
}

fn set(source: &mut Source, tenant: &str, key: &str, value: &str) -> Result<Policy, Error> {
    let mut changed = source.clone();
    changed.set(tenant, &[(key.into(), value.into())])?;
    *source = changed;
    source.compile()
}

#[test]
fn the_fixture_means_what_it_says() {
    let policy = source(FILE).compile().unwrap();
    assert_eq!(
        (policy.host.counters, policy.host.samples_per_second),
        (Some(4), Some(20_000))
    );
    let (acme, lab) = (
        &policy.tenants["acme"].limits,
        &policy.tenants["lab"].limits,
    );
    assert_eq!(acme.events.to_string(), "cycles,instructions,branches");
    assert_eq!(
        (acme.counters, acme.bts, acme.introspect),
        (Some(2), false, Introspect::Kernel)
    );
    assert_eq!(
        (acme.fleet_counters, acme.counter_hours_per_day),
        (Some(64), Some(100.0))
    );
    assert_eq!(
        (&lab.events, lab.counters, lab.weight),
        (&Events::Tier(Tier::Architectural), None, 3)
    );
}

#[test]
fn it_reads_the_same_however_it_is_saved() {
    let wide = |unit: fn(u16) -> [u8; 2]| {
        Vec::from_iter(format!("\u{feff}{FILE}").encode_utf16().flat_map(unit))
    };
    let shouted = FILE
        .to_uppercase()
        .replace("\"ACME\"", "\"acme\"")
        .replace("STAFF", "staff");
    for bytes in [
        format!("\u{feff}{}", FILE.replace('\n', "  \r\n\r\n")).into_bytes(),
        FILE.replace('\n', "\r").into_bytes(),
        FILE.replace("_per_", "-per-").trim_end().into(),
        [b"# caf\xe9\n", FILE.as_bytes()].concat(),
        shouted.into_bytes(),
        wide(u16::to_le_bytes),
        wide(u16::to_be_bytes),
    ] {
        assert_eq!(source(&decode(&bytes)).compile(), source(FILE).compile());
    }
}

#[test]
fn a_mistake_has_its_line_and_a_remedy() {
    for (file, expected) in [
        (
            "\n[tenants.a]\ncountres = 2",
            "line 3: there is no key \"countres\" here; did you mean `counters`?",
        ),
        (
            "[tenant.a]",
            "line 1: there is no key \"tenant\" here; did you mean `tenants`?",
        ),
        (
            "[defaults]\nevents = [\"cycels\"]",
            "line 2: events has no event \"cycels\"; did you mean `cycles`?",
        ),
        (
            "[defaults]\nevents = \"standart\"",
            "did you mean `standard`?",
        ),
        (
            "[host]\n\ncounters = -1",
            "line 3: counters must be a whole number",
        ),
        (
            "[defaults]\nintrospect = \"kernal\"",
            "did you mean `kernel`?",
        ),
        (
            "[defaults]\ncounter_hours_per_day = nan",
            "a number of hours",
        ),
        (
            "[tenants.a]\n[tenants.A]",
            "line 2: the tenant a is given twice",
        ),
        (
            "[tenants.a]\nbts = true\nBTS = false",
            "line 3: bts is given twice",
        ),
        ("[tenants.\"a/b\"]", "cannot name a tenant"),
        ("[tenants]\ncounters = 2", "line 2: this must be a section"),
        ("[host]\ncounters = = 2", "line 2: "),
        ("[host]\n[HOST]", "line 2: host is given twice"),
        ("version = 2", "use a newer one"),
        ("version = 'one'", "write version = 1"),
    ] {
        assert!(
            complaint(file).contains(expected),
            "{file}: {}",
            complaint(file)
        );
    }
}

#[test]
fn an_override_beats_the_file_until_it_is_taken_back() {
    let mut source = source(FILE);
    let counters = |policy: Policy| policy.tenants["acme"].limits.counters;
    assert_eq!(
        set(&mut source, "Acme", "Counters", "unlimited").map(counters),
        Ok(None)
    );
    source.file = FILE.replace("counters = 2", "counters = 3");
    assert_eq!(source.compile().map(counters), Ok(None));
    assert!(set(&mut source, "acme", "counters", "many").is_err());
    assert_eq!(
        set(&mut source, "acme", "counters", "").map(counters),
        Ok(Some(3))
    );
}

#[test]
fn only_naming_its_users_makes_a_tenant() {
    let mut source = source(FILE);
    let refusal = set(&mut source, "acne", "counters", "1").unwrap_err();
    assert!(
        refusal.to_string().contains("did you mean acme?"),
        "{refusal}"
    );
    assert_eq!(
        set(&mut source, "new", "users", "ann, bob")
            .unwrap()
            .tenants["new"]
            .users,
        ["ann", "bob"]
    );
    assert!(
        !set(&mut source, "new", "users", "")
            .unwrap()
            .tenants
            .contains_key("new")
    );
}

#[test]
fn a_tenant_that_leaves_the_file_is_gone() {
    let mut source = source(FILE);
    for tenant in ["acme", "new"] {
        set(&mut source, tenant, "users", "ann").unwrap();
    }
    let changes = source.replace_file("[tenants.lab]\ncounters = 0x2\n[tenants.b]");
    assert_eq!(
        changes.unwrap(),
        "changes [host], removes acme, adds b, changes lab, changes new"
    );
    assert_eq!(
        source.compile().unwrap().tenants["lab"].limits.counters,
        Some(2)
    );
}

#[test]
fn the_hosts_configuration_names_a_socket_or_none() {
    assert_eq!(
        named_socket(b"\xef\xbb\xbfBroker = '/run/B'\r\n"),
        Ok(Some("/run/B".into()))
    );
    assert_eq!(named_socket(b"# none yet\nversion = 1"), Ok(None));
    assert_eq!(named_socket(b"version = \"1\""), Ok(None));
    for bad in ["brokr = '/b'", "broker = 'b'", "broker = /b", "broker = 1"] {
        assert_eq!(
            named_socket(bad.as_bytes()).unwrap_err().line,
            Some(1),
            "{bad}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_damage_gives_a_policy_or_an_inert_complaint(at in 0..FILE.len(), cut in 0..9usize, junk in "[\\[\\]=\"\n.\u{1b}é0a{},]{0,4}") {
        let file = [&FILE[..at], &junk, FILE.get(at + cut..).unwrap_or("")].concat();
        if let Err(error) = source(&file).compile() {
            prop_assert!(error.line.is_some() && !error.to_string().contains(char::is_control));
        }
    }
}
