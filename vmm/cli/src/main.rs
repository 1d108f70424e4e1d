//! The `tallyvm` command. The same executable is also the guest's init and the file server.

mod api;
mod broker;
mod condition;
mod console;
mod count;
mod debuginfod;
mod doctor;
mod exec;
mod keeper;
mod lab;
mod logger;
mod manuals;
mod pause;
mod places;
mod process;
mod profiler;
mod ps;
mod quota;
mod record;
mod remedy;
mod report;
mod run;
mod snapshot;
mod stat;
mod stop;
mod switches;
mod table;
mod terminal;
mod text;
mod top;
mod trace;
mod units;
mod until;
mod vms;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

/// How `run`, `exec`, `count` and `lab` report a failure of their own, as `env` and `timeout` do.
const OWN_FAILURE: u8 = 125;

/// A virtual machine monitor whose guests get working performance counters
#[derive(Parser)]
#[command(name = "tallyvm", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Boot a guest and run a command in it
    Run(Box<run::Args>),
    /// Count exactly what a command runs, by function, and compare that with a baseline
    Count(Box<count::Args>),
    /// List running VMs
    Ps(ps::Args),
    /// Run another command, or a shell, in a running VM
    Exec(exec::Args),
    /// Attach to a VM's serial console; Ctrl-] detaches
    Console(console::Args),
    /// Stop a VM's vCPUs until `resume`
    Pause(pause::Args),
    /// Let a paused VM run again
    Resume(pause::Args),
    /// End a VM and wait until it is gone
    Stop(stop::Args),
    /// Count events by VM and state, and show where each vCPU's time goes
    Stat(stat::Args),
    /// Watch VMs live, with their hottest functions
    Top(top::Args),
    /// Sample VMs into a file, with stacks through guest, hypervisor and host
    Record(record::Args),
    /// Turn a recording into a report, a flame graph, a web page, or a file for another profiler
    Report(report::Args),
    /// Print the branches that a guest takes
    Trace(trace::Args),
    /// Save a running VM into a folder, for `run --restore`
    Snapshot(snapshot::Args),
    /// Ration this host's performance counters among tenants
    Broker(broker::Args),
    /// Show and change tenants' limits, and show what they have used
    Quota(quota::Args),
    /// Check this host and suggest fixes
    Doctor(doctor::Args),
    /// Run a command on an emulated KVM host
    Lab(lab::Args),
    /// Write the man pages and shell completions into a folder, such as /usr/local/share
    Manuals(manuals::Args),
}

fn parse() -> Result<Cli, clap::Error> {
    let matches = Cli::command().try_get_matches()?;
    let mut cli = Cli::from_arg_matches(&matches)?;
    match (&mut cli.command, matches.subcommand()) {
        (Command::Run(args), Some((_, matches))) => args.note_typed(matches),
        (Command::Count(args), Some((_, matches))) => args.run.note_typed(matches),
        _ => {}
    }
    Ok(cli)
}

fn main() -> ExitCode {
    if tallyvm_images::init::is_guest_init() {
        tallyvm_images::init::main()
    }
    if tallyvm_share::is_server() {
        tallyvm_share::main()
    }
    logger::install();
    let helper = (profiler::is_profiler().then(profiler::main))
        .or_else(|| keeper::is_keeper().then(keeper::main));
    if let Some(result) = helper {
        return result.unwrap_or_else(|error| {
            log::error!("{}", remedy::describe(&error));
            ExitCode::FAILURE
        });
    }

    // These pass a command's exit status on, so the usual 1 and 2 are not theirs to use.
    let wraps_a_command = std::env::args_os()
        .nth(1)
        .is_some_and(|word| ["run", "exec", "count", "lab"].iter().any(|it| word == *it));
    let failure = |usual| ExitCode::from(if wraps_a_command { OWN_FAILURE } else { usual });

    if let Some(advice) = vms::advice_on_a_command(std::env::args_os()) {
        log::error!("{advice}");
        return failure(2);
    }
    let cli = match parse() {
        Ok(cli) => cli,
        Err(error) => match error.to_string().strip_prefix("error: ") {
            Some(message) => {
                log::error!("{}", message.trim_end());
                return failure(2);
            }
            // Help, or the version.
            None => error.exit(),
        },
    };
    let result = match cli.command {
        Command::Run(args) => run::run(*args),
        Command::Count(args) => count::run(&args),
        Command::Ps(args) => ps::run(&args),
        Command::Exec(args) => exec::run(args),
        Command::Console(args) => console::run(&args),
        Command::Pause(args) => pause::pause(&args),
        Command::Resume(args) => pause::resume(&args),
        Command::Stop(args) => stop::run(&args),
        Command::Stat(args) => stat::run(&args),
        Command::Top(args) => top::run(&args),
        Command::Record(args) => record::run(&args),
        Command::Report(args) => report::run(&args),
        Command::Trace(args) => trace::run(&args),
        Command::Snapshot(args) => snapshot::run(&args),
        Command::Broker(args) => broker::run(args),
        Command::Quota(args) => quota::run(args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Lab(args) => lab::run(args),
        Command::Manuals(args) => manuals::run(&args, Cli::command()),
    };
    result.unwrap_or_else(|error| {
        log::error!("{}", remedy::describe(&error));
        failure(1)
    })
}
