//! The benchmark's figures, as a table or as JSON.

use std::fmt;

use serde::Serialize;

use super::method::{Method, Workload};
use crate::abi::units::Bytes;
use crate::cli::output;
use crate::ops::report;
use crate::target::stats::CycleStats;

pub const SIMULATED: &str =
    "SIMULATED: these are not GPU figures. The \"GPU\" is host memory, so only the logic is real.";

#[derive(Clone, Copy, Serialize)]
pub struct Cycle {
    checkpoint_seconds: f64,
    restore_seconds: f64,
    pub copy_out_gb_per_second: Option<f64>,
    pub copy_in_gb_per_second: Option<f64>,
    pool_bytes: Option<u64>,
    #[serde(flatten)]
    stats: CycleStats,
    /// Against the driver alone's warm cycle in the same run.
    speedup: Option<f64>,
}

impl Cycle {
    pub fn of(out: &report::Report, back: &report::Report, pool_bytes: Option<u64>) -> Self {
        let rate = |report: &report::Report| report.processes[0].copy_gb_per_second;
        Self {
            checkpoint_seconds: out.seconds,
            restore_seconds: back.seconds,
            copy_out_gb_per_second: rate(out),
            copy_in_gb_per_second: rate(back),
            pool_bytes,
            stats: out.processes[0].stats,
            speedup: None,
        }
    }

    fn seconds(&self) -> f64 {
        self.checkpoint_seconds + self.restore_seconds
    }
}

#[derive(Serialize)]
pub struct Row {
    method: Method,
    threads: Option<u64>,
    kernel: Option<String>,
    first: Cycle,
    /// The median of `warm_cycles` by total time, or the slower of the middle two.
    warm: Cycle,
    pub warm_cycles: Vec<Cycle>,
    #[serde(skip)]
    image_bytes: Option<u64>,
}

impl Row {
    /// `cycles` holds the first and at least one more.
    pub fn new(
        method: Method,
        mut cycles: Vec<Cycle>,
        threads: Option<(u64, String)>,
        image_bytes: Option<u64>,
    ) -> Self {
        let first = cycles.remove(0);
        let mut by_time = cycles.clone();
        by_time.sort_by(|a, b| a.seconds().total_cmp(&b.seconds()));
        // For the baseline the faster one, so that neither choice flatters a ratio.
        let middle = if method == Method::Driver { (by_time.len() - 1) / 2 } else { by_time.len() / 2 };
        let (threads, kernel) = threads.unzip();
        Self { method, threads, kernel, first, warm: by_time[middle], warm_cycles: cycles, image_bytes }
    }
}

#[derive(Serialize)]
pub struct Report {
    pub gpu: String,
    pub driver: Option<String>,
    pub simulated: bool,
    pub cpus: usize,
    pub workload: Workload,
    pub bf16: bool,
    pub random_bytes: u64,
    pub zero_bytes: u64,
    /// With the context.
    pub image_bytes: Option<u64>,
    pub gpu_held_open: bool,
    pub link_out_gb_per_second: f64,
    pub link_in_gb_per_second: f64,
    pub rows: Vec<Row>,
}

impl Report {
    /// The driver's row comes first, if at all.
    pub fn add(&mut self, mut row: Row) {
        let baseline = Some(self.rows.first().unwrap_or(&row)).filter(|first| first.method == Method::Driver);
        let baseline = baseline.map(|driver| driver.warm.seconds());
        for cycle in [&mut row.first, &mut row.warm].into_iter().chain(&mut row.warm_cycles) {
            cycle.speedup = baseline.map(|seconds| seconds / cycle.seconds());
        }
        self.image_bytes = self.image_bytes.or(row.image_bytes);
        self.rows.push(row);
    }

    fn table(&self) -> String {
        let or_dash = |cell: Option<String>| cell.unwrap_or_else(|| "-".to_owned());
        let times = |out: f64, back: f64| format!("{out:.2} + {back:.2} s");
        let timing = |cycle: &Cycle| {
            [
                times(cycle.checkpoint_seconds, cycle.restore_seconds),
                or_dash(cycle.speedup.map(|ratio| format!("{ratio:.1}x"))),
            ]
        };
        let rate = |rate: Option<f64>, link: f64| {
            or_dash(rate.map(|rate| format!("{rate:.1} ({:.0}%)", 100.0 * rate / link)))
        };
        let (link_out, link_in) = (self.link_out_gb_per_second, self.link_in_gb_per_second);

        let header = [
            "checkpoint + restore",
            "first cycle",
            "",
            "warm cycle",
            "",
            "GB/s out",
            "GB/s in",
            "pool",
            "zeros",
            "unchanged",
            "copied",
        ];
        let mut rows = vec![header.map(String::from).to_vec()];
        for Row { method, first, warm, .. } in &self.rows {
            let copying =
                [rate(warm.copy_out_gb_per_second, link_out), rate(warm.copy_in_gb_per_second, link_in)];
            let CycleStats { zero_bytes, unchanged_bytes, copied_bytes, .. } = warm.stats;
            let sizes = [warm.pool_bytes, zero_bytes, unchanged_bytes, copied_bytes]
                .map(|bytes| or_dash(bytes.map(|bytes| Bytes(bytes).to_string())));
            rows.push(
                [&[method.title().to_owned()][..], &timing(first), &timing(warm), &copying, &sizes].concat(),
            );
        }
        let gigabytes = self.image_bytes.unwrap_or(self.random_bytes + self.zero_bytes) as f64 / 1e9;
        let limit = times(gigabytes / link_out, gigabytes / link_in);
        let link = [
            "link limit (pinned copy)",
            "",
            "",
            &limit,
            "",
            &rate(Some(link_out), link_out),
            &rate(Some(link_in), link_in),
        ];
        rows.push(link.map(String::from).to_vec());
        output::table(&rows, &[1, 2, 3, 4, 5, 6, 7, 8, 9, 10])
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.simulated {
            writeln!(f, "{SIMULATED}")?;
        }
        write!(
            f,
            "{}, driver {}, {} CPUs",
            self.gpu,
            self.driver.as_deref().unwrap_or("unknown"),
            self.cpus
        )?;
        if let Some(Row { threads: Some(threads), kernel: Some(kernel), .. }) =
            self.rows.last().filter(|row| row.method != Method::Pool)
        {
            write!(f, ", {threads} threads ({kernel})")?;
        }
        write!(
            f,
            "\n{} of random {}",
            Bytes(self.random_bytes),
            if self.bf16 { "bf16 numbers" } else { "data" }
        )?;
        if self.zero_bytes > 0 {
            write!(f, " and {} of zeros", Bytes(self.zero_bytes))?;
        }
        if let Some(image) = self.image_bytes {
            write!(f, ", {} with the context", Bytes(image))?;
        }
        if self.workload != Workload::Changing {
            write!(f, "; as in a server, only a few blocks change between cycles")?;
        }
        writeln!(f, "\n\n{}\n", self.table())?;
        let warm_cycles = self.rows.first().map_or(0, |row| row.warm_cycles.len());
        writeln!(
            f,
            "Warm is the median of {warm_cycles}. Ratios are against the driver's warm cycle; percentages are of the link."
        )?;
        write!(
            f,
            "The benchmark held the GPU open (cuInit) for every row. Every byte was checked after every cycle."
        )
    }
}
