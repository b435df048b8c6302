//! The helper: a thread that keeps a small context on one GPU, so that a restore can copy while the driver is still
//! rebuilding the target's own. It leaves the GPU whenever its memory is in someone's way, and comes back later.

use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::transaction::GpuLocks;
use crate::abi::cuda::Uuid;
use crate::abi::helper::LEAVE;
use crate::abi::page::{Note, Page};
use crate::abi::settings::Settings;
use crate::abi::units::{Bytes, GIB, MIB};
use crate::gpu::uploader::Uploader;
use crate::gpu::{self, Gpus};
use crate::os::{helper_socket, runtime_dir, sockets};
use crate::target::{Member, registry};

/// It makes its context while this much is free, and gives it up below the second.
const ROOM_TO_ENTER: u64 = 2 * GIB;
const ROOM_TO_STAY: u64 = 256 * MIB;
const LOOK_PERIOD: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
/// How long it stays off a GPU that it has left, or could not enter.
const ABSENCE: Duration = Duration::from_secs(10);
/// For a request, and for a ring in which nothing moves.
const PATIENCE: Duration = Duration::from_secs(2);

struct Helper {
    gpu: Uuid,
    settings: Settings,
    listener: UnixListener,
    uploader: Option<Uploader>,
    enters_after: Instant,
}

/// Starts a helper that lasts as long as this process. The inner error says why it is not on the GPU yet.
pub fn start(gpu: Uuid, settings: &Settings) -> anyhow::Result<anyhow::Result<()>> {
    let listener = match helper_socket::listen(&runtime_dir::path(settings), gpu) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => bail!("{gpu} has a helper already"),
        listener => listener.with_context(|| format!("cannot listen for restores onto {gpu}"))?,
    };
    let (settings, (sender, first_try)) = (settings.clone(), mpsc::channel());
    thread::Builder::new().name("helper".to_owned()).spawn(move || {
        let mut helper = Helper { gpu, settings, listener, uploader: None, enters_after: Instant::now() };
        let _ = sender.send(helper.enter());
        loop {
            helper.take_turn();
        }
    })?;
    Ok(first_try.recv_timeout(gpu::PATIENCE).context("the driver does not answer").flatten())
}

impl Helper {
    fn take_turn(&mut self) {
        let mut watched = [PollFd::new(&self.listener, PollFlags::IN)];
        if rustix::event::poll(&mut watched, Some(&LOOK_PERIOD)) == Ok(1) {
            let answered =
                self.listener.accept().map_err(Into::into).and_then(|(stream, _)| self.answer(stream));
            if let Err(error) = answered {
                tracing::info!("a restore onto {} got no help: {error:#}", self.gpu);
                // An error in `accept` may last.
                thread::sleep(Duration::from_millis(10));
            }
        } else if let Some(uploader) = &self.uploader {
            match uploader.free_bytes() {
                Ok(_) if self.is_awaited() => _ = self.leave("a restore waits for memory"),
                Ok(ROOM_TO_STAY..) => {}
                Ok(_) => _ = self.leave("little memory is free"),
                Err(error) => _ = self.leave(&format!("{error:#}")),
            }
        } else if Instant::now() >= self.enters_after && !self.is_awaited() {
            let _ = self.enter();
        }
    }

    /// True if a restore that no command has checked waits for memory on the GPU.
    fn is_awaited(&self) -> bool {
        let waits = |page: &Page| {
            page.gpus().contains(&self.gpu)
                && page.notes().any(|note| matches!(note, Note::WaitsForMemory | Note::WaitsToReturn))
        };
        registry::members(&self.settings)
            .is_ok_and(|members| members.iter().filter_map(Member::page).any(waits))
    }

    /// Under the GPU's lock, so that it takes nothing that a restore has counted on.
    fn enter(&mut self) -> anyhow::Result<()> {
        self.enters_after = Instant::now() + ABSENCE;
        let gpus = Gpus::open(gpu::BRIEFLY)?;
        let gpu = gpus.find(self.gpu)?;
        let deadline = Instant::now() + PATIENCE;
        let _lock = GpuLocks::default().with(&[(self.gpu, gpu.device_file()?)], &self.settings, deadline)?;
        ensure!(gpu.can_allocate(ROOM_TO_ENTER)?, "less than {} is free", Bytes(ROOM_TO_ENTER));
        self.uploader = Some(Uploader::open(self.gpu)?);
        Ok(())
    }

    /// Returns true if it was on the GPU.
    fn leave(&mut self, why: &str) -> bool {
        self.enters_after = Instant::now() + ABSENCE;
        self.uploader
            .take()
            .inspect(|_| tracing::info!("the helper leaves {} for now: {why}", self.gpu))
            .is_some()
    }

    fn answer(&mut self, mut stream: UnixStream) -> anyhow::Result<()> {
        let mut request = [0; 8];
        sockets::admit(&stream, PATIENCE)?;
        stream.read_exact(&mut request)?;
        let length = match u64::from_le_bytes(request) {
            LEAVE if self.leave("a restore needs its memory") => {
                return Ok(sockets::send(&stream, &[0], None)?);
            }
            LEAVE => return Ok(()),
            length => length,
        };
        let Some(uploader) = &self.uploader else { return Ok(()) };
        stream.set_nonblocking(true)?;
        let begin = || Ok(sockets::send(&stream, &[0], Some(uploader.ring_file.as_fd()))?);
        let mut moved_at = Instant::now();
        let mut is_over = |has_moved| {
            if has_moved {
                moved_at = Instant::now();
            }
            match (&stream).read_exact(&mut [0]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock && moved_at.elapsed() < PATIENCE => {
                    Ok(false)
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    Err(io::Error::from(ErrorKind::TimedOut).into())
                }
                read => Ok(read.map(|()| true)?),
            }
        };
        // Its shim may have given up while this served another.
        is_over(true)?;
        let buffer = uploader.fill(length, begin, is_over)?;
        Ok(sockets::send(&stream, &[0], Some(buffer.as_fd()))?)
    }
}
