//! The program that the benchmark checkpoints, and the benchmark's handle on it. They talk in lines.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, bail, ensure};

use super::cuda::{Block, Gpu};
use crate::abi::units::{Bytes, GIB, gb_per_second};
use crate::cli::output;
use crate::os::program;

/// What a server's requests change between two cycles, at the front of each GiB of its cache.
const USED_BY_REQUESTS: u64 = 4096;

/// The bit of a seed that makes the kernels write bf16 weights.
const WEIGHTS: u64 = 1 << 63;

/// The bytes of each kind that the worker puts on the GPU.
#[derive(Clone, Copy, Default, clap::Args)]
pub struct Shape {
    pub size: u64,
    /// A cache that is filled, and one that is not.
    pub cache: u64,
    pub zeros: u64,
    #[arg(long)]
    pub is_server: bool,
    #[arg(long)]
    pub bf16: bool,
}

/// A run of words, and the seed of what they hold.
struct Part {
    block: Block,
    seed: u64,
    changes: bool,
}

struct Workload {
    gpu: Gpu,
    parts: Vec<Part>,
    scratch: Block,
    last_seed: u64,
}

impl Workload {
    fn new(Shape { size, cache, zeros, is_server, bf16 }: Shape) -> anyhow::Result<Self> {
        let gpu = Gpu::start()?;
        let last_seed = if bf16 { WEIGHTS } else { 0 };
        let mut workload = Self { scratch: gpu.allocate(8)?, gpu, parts: Vec::new(), last_seed };
        for (total, has_data, is_cache) in [(size, true, false), (cache, true, true), (zeros, false, true)] {
            for at in (0..total).step_by(GIB as usize) {
                let block =
                    workload.gpu.allocate(GIB.min(total - at).next_multiple_of(8)).with_context(|| {
                        format!(
                            "cannot put {} on the GPU; lower --size or --zeros",
                            Bytes(size + cache + zeros)
                        )
                    })?;
                let (used, rest) = block.split_at(if is_server && is_cache { USED_BY_REQUESTS } else { 0 });
                workload.add(used, true, true)?;
                workload.add(rest, has_data, has_data && !is_server)?;
            }
        }
        Ok(workload)
    }

    fn add(&mut self, block: Block, has_data: bool, changes: bool) -> anyhow::Result<()> {
        if block.bytes == 0 {
            return Ok(());
        }
        self.last_seed += 1;
        let seed = if has_data { self.last_seed } else { 0 };
        self.parts.push(Part { block, seed, changes });
        self.gpu.fill(block, seed)
    }

    /// New data for each cycle, so that bytes left over from the last one cannot pass for right.
    fn refill(&mut self) -> anyhow::Result<()> {
        for part in self.parts.iter_mut().filter(|part| part.changes) {
            self.last_seed += 1;
            part.seed = self.last_seed;
            self.gpu.fill(part.block, part.seed)?;
        }
        Ok(())
    }

    fn wrong_words(&self) -> anyhow::Result<u64> {
        self.parts.iter().map(|part| self.gpu.count_wrong(part.block, part.seed, self.scratch)).sum()
    }

    /// The best of a few plain copies with pinned memory, out and then in.
    fn link_rates(&self) -> anyhow::Result<[f64; 2]> {
        let mut host = self.gpu.pin(self.parts[0].block.bytes)?;
        let mut best = [0f64; 2];
        for way in [0, 1].repeat(5) {
            let started = Instant::now();
            let bytes = self.gpu.copy(self.parts[0].block, &mut host, way == 0)?;
            best[way] = best[way].max(gb_per_second(bytes, started.elapsed().as_secs_f64()));
        }
        Ok(best)
    }
}

pub fn serve(shape: Shape) -> anyhow::Result<()> {
    // A worker that is checkpointed when the benchmark dies would otherwise hold its image for ever.
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    let mut workload = Workload::new(shape)?;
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
    pub fn start(shape: Shape, set_up: impl FnOnce(&mut Command)) -> anyhow::Result<Self> {
        let mut command = Command::new(program::own_program()?);
        command
            .arg("bench-worker")
            .args([shape.size, shape.cache, shape.zeros].map(|bytes| bytes.to_string()))
            .args(shape.is_server.then_some("--is-server"))
            .args(shape.bf16.then_some("--bf16"))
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
