//! `cuwake status`.

use super::output;
use crate::abi::units::Bytes;
use crate::ops::status::{self, Cycle, Status};
use crate::os::program;

pub fn status(label: Option<&str>, json: bool) -> anyhow::Result<()> {
    let processes = status::status(label, &program::settings()?)?;
    if json {
        output::json(&serde_json::json!({ "processes": processes }))
    } else if processes.is_empty() {
        output::line("no process with the shim has started CUDA; start one with `cuwake run`")
    } else {
        output::line(render(&processes))
    }
}

fn render(processes: &[Status]) -> String {
    let header = ["NAME", "PID", "COMMAND", "STATE", "ON GPU", "IN RAM", "HUGE", "PATH", "LAST CYCLE"];
    let row = |status: &Status| {
        let pool = status.pool.as_ref();
        let cells = [
            status.name.clone(),
            Some(status.pid.to_string()),
            status.command.clone(),
            Some(status.state.to_owned()),
            status.gpu_bytes.map(|bytes| Bytes(bytes).to_string()),
            pool.map(|pool| Bytes(pool.bytes).to_string()),
            pool.and_then(|pool| pool.huge_share).map(|share| format!("{:.0}%", share * 100.0)),
            Some(status.path.to_owned()),
            status.last_cycle.as_ref().map(summary),
        ];
        cells.map(|cell| cell.unwrap_or_else(|| "-".to_owned())).to_vec()
    };
    let rows: Vec<_> =
        [header.map(String::from).to_vec()].into_iter().chain(processes.iter().map(row)).collect();
    let notes = processes.iter().flat_map(|status| {
        let shares = status
            .last_cycle
            .as_ref()
            .filter(|_| status.direct_bytes.is_some())
            .map(|cycle| format!("last cycle: {}", cycle.stats));
        shares.into_iter().chain(status.notes.clone()).map(|note| format!("\npid {}: {note}", status.pid))
    });
    output::table(&rows, &[1, 4, 5, 6]) + &notes.collect::<String>()
}

fn summary(cycle: &Cycle) -> String {
    let way = |word, seconds: Option<f64>, rate: Option<f64>| match seconds {
        Some(seconds) => Some(format!("{word} {seconds:.2} s")),
        None => Some(format!("{word} {:.1} GB/s", rate?)),
    };
    let parts = [
        cycle.stats.bytes.map(|bytes| Bytes(bytes).to_string()),
        way("out", cycle.checkpoint_seconds, cycle.copy_out_gb_per_second),
        way("in", cycle.restore_seconds, cycle.copy_in_gb_per_second),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
