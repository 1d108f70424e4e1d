//! `tallyvm manuals`: man pages and shell completions, from the very options that are parsed.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap_complete::Shell;

const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/tallyvm"),
    (Shell::Fish, "fish/vendor_completions.d/tallyvm.fish"),
    (Shell::Zsh, "zsh/vendor-completions/_tallyvm"),
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// They go into its folders `man`, `bash-completion`, `fish` and `zsh`
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

pub(crate) fn run(Args { folder }: &Args, mut command: clap::Command) -> anyhow::Result<ExitCode> {
    let mut write = || {
        let pages = folder.join("man/man1");
        fs::create_dir_all(&pages)?;
        let manual = "The manual is in /usr/share/doc/tallyvm, or in docs/ of the source.";
        let documented = command
            .clone()
            .propagate_version(true)
            .after_long_help(manual);
        clap_mangen::generate_to(
            documented.mut_subcommands(|it| it.after_long_help(manual)),
            pages,
        )?;
        COMPLETIONS.into_iter().try_for_each(|(shell, name)| {
            let (path, mut script) = (folder.join(name), Vec::new());
            clap_complete::generate(shell, &mut command, "tallyvm", &mut script);
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::write(path, script)
        })
    };
    write().with_context(|| {
        format!(
            "cannot write to {}; name a folder of your own",
            folder.display()
        )
    })?;
    Ok(ExitCode::SUCCESS)
}
