//! The program that the benchmark checkpoints, and the benchmark's handle on it. They talk in lines.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, bail, ensure};

use super::cuda::{Block, Gpu};
use crate::cli::output;
use crate::common::units::{Bytes, GIB, gb_per_second};

/// Random blocks, then blocks of zeros.
struct Workload {
    gpu: Gpu,
    random: Vec<Block>,
    zeros: Vec<Block>,
    scratch: Block,
    round: u64,
}

impl Workload {
    fn blocks_and_seeds(&self) -> impl Iterator<Item = (Block, u64)> {
        let random = self.random.iter().copied().zip(self.round * 65_536 + 1..);
        random.chain(self.zeros.iter().map(|block| (*block, 0)))
    }

    /// New data for each cycle, so that bytes left over from the last one cannot pass for right.
    fn refill(&mut self) -> anyhow::Result<()> {
        self.round += 1;
        self.blocks_and_seeds().try_for_each(|(block, seed)| self.gpu.fill(block, seed))
    }

    fn wrong_words(&self) -> anyhow::Result<u64> {
        self.blocks_and_seeds().map(|(block, seed)| self.gpu.count_wrong(block, seed, self.scratch)).sum()
    }

    /// The best of a few plain copies with pinned memory, out and then in.
    fn link_rates(&self) -> anyhow::Result<[f64; 2]> {
        let mut host = self.gpu.pin(self.random[0].bytes)?;
        let mut best = [0f64; 2];
        for way in [0, 1].repeat(5) {
            let started = Instant::now();
            let bytes = self.gpu.copy(self.random[0], &mut host, way == 0)?;
            best[way] = best[way].max(gb_per_second(bytes, started.elapsed().as_secs_f64()));
        }
        Ok(best)
    }
}

pub fn serve(size: u64, zeros: u64) -> anyhow::Result<()> {
    // A worker that is checkpointed when the benchmark dies would otherwise hold its image for ever.
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    let gpu = Gpu::start()?;
    let allocate = |total: u64| {
        let blocks =
            (0..total).step_by(GIB as usize).map(|at| gpu.allocate(GIB.min(total - at).next_multiple_of(8)));
        let blocks = blocks.collect::<anyhow::Result<Vec<_>>>();
        blocks.with_context(|| {
            format!("cannot put {} on the GPU; lower --size or --zeros", Bytes(size + zeros))
        })
    };
    let mut workload = Workload {
        random: allocate(size)?,
        zeros: allocate(zeros)?,
        scratch: gpu.allocate(8)?,
        round: 0,
        gpu,
    };
    for request in std::io::stdin().lines() {
        let answer = match request?.as_str() {
            "refill" => workload.refill().map(|()| String::new())?,
            "check" => workload.wrong_words()?.to_string(),
            "link" => serde_json::to_string(&workload.link_rates()?)?,
            other => bail!("unknown request {other:?}"),
        };
        output::line(answer)?;
    }
    Ok(())
}

pub struct Worker {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Worker {
    pub fn start(size: u64, zeros: u64, set_up: impl FnOnce(&mut Command)) -> anyhow::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(["bench-worker", &size.to_string(), &zeros.to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        set_up(&mut command);
        let mut child = command.spawn().context("cannot start the workload")?;
        let answers = BufReader::new(child.stdout.take().context("stdout is piped")?);
        let mut worker = Self { child, answers };
        worker.ask("refill")?;
        Ok(worker)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Checks every byte, then writes new ones.
    pub fn check_and_refill(&mut self) -> anyhow::Result<()> {
        let wrong = self.ask("check")?;
        ensure!(wrong == "0", "{wrong} words came back wrong; please report this");
        self.ask("refill").map(drop)
    }

    pub fn link_rates(&mut self) -> anyhow::Result<[f64; 2]> {
        Ok(serde_json::from_str(&self.ask("link")?)?)
    }

    /// Lets it exit by itself, so that it removes its socket.
    pub fn finish(mut self) -> anyhow::Result<()> {
        ensure!(self.child.wait()?.success(), "the workload failed");
        Ok(())
    }

    fn ask(&mut self, request: &str) -> anyhow::Result<String> {
        let mut answer = String::new();
        let asked =
            self.child.stdin.as_ref().is_some_and(|mut requests| writeln!(requests, "{request}").is_ok());
        ensure!(asked && self.answers.read_line(&mut answer)? > 0, "the workload stopped");
        Ok(answer.trim().to_owned())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
