//! Lines cells up in columns.

use crate::text::inert;

const WIDEST: usize = 100;

/// A heading that starts with `>` is that of a column of numbers, which are set flush right.
pub(crate) fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut lines = vec![headings.map(|heading| heading.trim_start_matches('>').to_owned())];
    let safe = |cell: String| inert(&cell).chars().take(WIDEST).collect();
    lines.extend(rows.into_iter().map(|row| row.map(safe)));
    let widths: [usize; N] = std::array::from_fn(|column| {
        lines
            .iter()
            .map(|line| line[column].len())
            .fold(0, usize::max)
    });
    let mut table = String::new();
    for line in &lines {
        let cells = line.iter().zip(widths).zip(headings);
        let padded: String = cells
            .map(|((cell, width), heading)| match heading.starts_with('>') {
                true => format!("{cell:>width$}  "),
                false => format!("{cell:width$}  "),
            })
            .collect();
        table += padded.trim_end();
        table += "\n";
    }
    table
}
