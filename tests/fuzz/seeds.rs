//! Writes each target's seeds into a folder of its name, below the one that is given.

use std::{env, fs, io};

fn main() -> io::Result<()> {
    let corpus =
        std::path::PathBuf::from(env::args_os().nth(1).ok_or(io::ErrorKind::InvalidInput)?);
    for target in tallyvm_fuzz::TARGETS {
        let folder = corpus.join(target.name);
        fs::create_dir_all(&folder)?;
        for (index, input) in target.known_inputs().iter().enumerate() {
            fs::write(folder.join(format!("seed{index}")), input)?;
        }
    }
    Ok(())
}
