//! Printing that never panics: a closed pipe must not stop a transaction half-way.

use std::fmt::Display;
use std::io::{self, Write};

use comfy_table::{CellAlignment, Table, presets};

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
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if numeric.contains(&index) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}
