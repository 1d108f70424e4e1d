//! Counts its own cycles and instructions. Run it under `tallyvm run --vpmu=model=paravirt`.

use std::hint::black_box;
use std::io;

use vpmu_session::{Config, Event, Session, Target};

fn main() -> io::Result<()> {
    let session = Session::open()?;
    let [cycles, instructions] = session.allocate()?;
    let sampled = Config {
        period: 1_000_000,
        ..Config::user(Event::INSTRUCTIONS)
    };
    session.configure(&[
        (cycles, Config::user(Event::CYCLES)),
        (instructions, sampled),
    ])?;
    session.attach(Target::Caller)?;

    session.start()?;
    (0..1_000_000).for_each(|turn| _ = black_box(turn));
    session.stop()?;

    let counts = session.read()?;
    for (name, counter) in [("cycles", cycles), ("instructions", instructions)] {
        match counts[counter].exact() {
            Some(count) => println!("{count} {name}"),
            None => println!("the host missed some {name}"),
        }
    }
    // With no message waiting, this would block.
    if counts[instructions].value > 2 * sampled.period {
        for overflow in session.overflows()? {
            println!("overflow at {} instructions", overflow.value);
        }
    }
    Ok(())
}
