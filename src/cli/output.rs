//! Printing that never panics: a closed pipe must not stop a transaction half-way.

use std::fmt::Display;
use std::io::{self, Write};

/// In one write, so that neither a program that shares the stream nor a reader gets between its parts.
fn write_line(mut stream: impl Write, text: impl Display) -> io::Result<()> {
    stream.write_all(format!("{text}\n").as_bytes())
}

pub fn line(text: impl Display) -> anyhow::Result<()> {
    match write_line(io::stdout(), text) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(anyhow::anyhow!("cannot write to stdout: {error}"))
        }
        _ => Ok(()),
    }
}

pub fn json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    line(serde_json::to_string_pretty(value)?)
}

pub fn remark(text: impl Display) {
    let _ = write_line(io::stderr(), format_args!("cuwake: {text}"));
}

/// Lines up columns. Those listed in `numeric` are set flush right.
pub fn table(rows: &[Vec<String>], numeric: &[usize]) -> String {
    let width =
        |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max();
    let pad = |(column, cell): (usize, &String)| {
        let width = width(column).unwrap_or(0);
        if numeric.contains(&column) { format!("{cell:>width$}") } else { format!("{cell:<width$}") }
    };
    let line = |row: &Vec<String>| {
        row.iter().enumerate().map(pad).collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
