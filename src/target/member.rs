//! One CUDA process of a target.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fmt, io};

use anyhow::{Context, bail};

use super::Connection;
use crate::abi::cuda::{self, CudaError, JOB_VARIABLE, State, Uuid};
use crate::abi::page::{Field, Hazard, MappedPage, Note, Page, Text};
use crate::abi::protocol::{Reply, Request};
use crate::gpu::{Gpus, driver};
use crate::os::host_memory::{Headroom, Limits};
use crate::os::process::Process;
use crate::os::runtime_dir::user_id;

/// How long a shim gets for a request that does not involve the driver.
pub const PROMPTLY: Duration = Duration::from_secs(2);

pub struct Member {
    /// `None` for a process that shares our runtime directory but not our pid namespace.
    pub process: Option<Process>,
    /// As we see it if we can, else as the process does.
    pub pid: i32,
    pub user: u32,
    pub socket: Option<PathBuf>,
    page: PageAccess,
}

enum PageAccess {
    NoShim,
    Mapped(MappedPage),
    /// Asked for over the socket each time. This is the latest answer.
    Copied(Box<Page>),
}

fn socket_of(process: &Process, page: &Page) -> Option<PathBuf> {
    Some(process.dir().join("root").join(page.text(Text::Socket)?.trim_start_matches('/')))
}

impl Member {
    /// The process, if it has started CUDA under the shim. This never touches the socket.
    pub fn with_shim(process: &Process) -> io::Result<Option<Self>> {
        let Some(page) = process.status_page()? else { return Ok(None) };
        Ok(Some(Self {
            socket: socket_of(process, &page),
            page: PageAccess::Mapped(page),
            ..Self::bare(process)?
        }))
    }

    /// The process, if it has started CUDA.
    pub fn if_cuda(process: &Process) -> anyhow::Result<Option<Self>> {
        if let Some(member) = Self::with_shim(process)? {
            return Ok(Some(member));
        }
        if !process.may_use_cuda() {
            return Ok(None);
        }
        let uses_cuda = match driver::restore_thread(process.pid)? {
            Ok(_) => true,
            // One that we may not ask is kept, so that the command fails and does not leave it on the GPU.
            Err(CudaError::OPERATING_SYSTEM) if process.is_off_limits() => true,
            // The driver gives the same answer when it cannot read `/proc`.
            Err(_) => process.has_restore_thread()?,
        };
        Ok(uses_cuda.then(|| Self::bare(process)).transpose()?)
    }

    /// A process that is known to use CUDA, and has no shim.
    pub fn bare(process: &Process) -> io::Result<Self> {
        let user = process.user()?.unwrap_or(user_id());
        Ok(Self {
            pid: process.pid,
            user,
            process: Some(process.clone()),
            socket: None,
            page: PageAccess::NoShim,
        })
    }

    /// Whatever listens on `socket`.
    pub fn behind(socket: PathBuf) -> io::Result<Self> {
        let mut connection = Connection::open(&socket)?;
        let process = connection.peer_pid.map_or(Ok(None), Process::find)?;
        if let Some(member) = process.as_ref().map_or(Ok(None), Self::with_shim)? {
            return Ok(Self { socket: Some(socket), ..member });
        }
        let page = Box::new(Page::from_bytes(&fetch_page(&mut connection)?));
        let pid = process.as_ref().map_or(page.get(Field::Pid) as i32, |process| process.pid);
        let user = process.as_ref().map_or(Ok(None), Process::user)?.unwrap_or(connection.peer_user);
        Ok(Self { process, pid, user, socket: Some(socket), page: PageAccess::Copied(page) })
    }

    /// The status page as it is now, or as it last was if it cannot be had. `None` without the shim.
    pub fn page(&self) -> Option<&Page> {
        let _ = self.refresh();
        match &self.page {
            PageAccess::NoShim => None,
            PageAccess::Mapped(page) => Some(page),
            PageAccess::Copied(page) => Some(page),
        }
    }

    /// Succeeds only if `page` is current, which a check needs to know.
    pub fn refresh(&self) -> anyhow::Result<()> {
        if let PageAccess::Copied(page) = &self.page {
            let bytes = self.try_connect().and_then(|mut connection| fetch_page(&mut connection));
            page.overwrite(&bytes.with_context(|| format!("{self} does not answer on its socket"))?);
        }
        Ok(())
    }

    /// A word of the status page; 0 without the shim.
    pub fn field(&self, field: Field) -> u64 {
        self.page().map_or(0, |page| page.get(field))
    }

    /// Every command locks members in this order, so that none can deadlock with another.
    pub fn lock_order(&self) -> (i32, Option<&OsStr>) {
        (self.pid, self.socket.as_deref().and_then(Path::file_name))
    }

    pub fn name(&self) -> Option<String> {
        self.page()?.text(Text::Name)
    }

    pub fn command(&self) -> Option<String> {
        Some(self.process.as_ref()?.command.clone())
    }

    /// A process that has only called `cuInit` or NVML copies nothing and waits for no one.
    pub fn may_have_context(&self) -> bool {
        self.page().is_none_or(|page| {
            !page.gpus().is_empty() || page.get(Field::ImageBytes) > 0 || page.get(Field::GuardedBytes) > 0
        })
    }

    /// Its real state when the driver or the status page reports `state`. The driver knows nothing of a lost process,
    /// or of memory that the direct engine has offloaded.
    pub fn state_behind(&self, state: State) -> State {
        match state {
            State::Checkpointed if self.field(Field::Lost) != 0 => State::Failed,
            State::Running if self.keeps_context() => State::Checkpointed,
            State::Running if self.field(Field::DirectOffloaded) > 0 => State::Restoring,
            state => state,
        }
    }

    /// True if it is checkpointed with its contexts still on the GPU.
    pub fn keeps_context(&self) -> bool {
        self.field(Field::KeepsContext) != 0
    }

    /// True if the direct engine's memory is in a store, and can come from there a window at a time.
    pub fn is_streamed(&self) -> bool {
        self.field(Field::Streamed) != 0
    }

    /// The direct engine's memory that stays with the contexts that `members` have kept. `None` if none has.
    pub fn kept_bytes(members: &[Self]) -> Option<u64> {
        let kept = members.iter().filter(|member| member.keeps_context());
        kept.map(Self::direct_bytes_on_gpu).reduce(u64::saturating_add)
    }

    pub fn direct_bytes_on_gpu(&self) -> u64 {
        self.field(Field::DirectBytes).saturating_sub(self.field(Field::DirectOffloaded))
    }

    /// The size of the image that it holds in `state`: what a restore needs on the GPU.
    pub fn image_bytes(&self, state: Option<State>) -> u64 {
        let is_on_gpu = matches!(state, Some(State::Running | State::Locked));
        self.field(Field::DirectOffloaded).saturating_add(if is_on_gpu {
            0
        } else {
            self.field(Field::ImageBytes)
        })
    }

    /// True too if that cannot be told.
    pub fn is_in_job(&self) -> bool {
        self.field(Field::InJob) != 0 || (self.page().is_none() && !matches!(self.job(), Ok(None)))
    }

    /// Its `job_id`. The first release's shim does not give it, so then it is known only from the environment.
    pub fn job(&self) -> io::Result<Option<u64>> {
        match (self.field(Field::Job), &self.process) {
            (0, Some(process)) => {
                let file = process.environment()?.get(JOB_VARIABLE).filter(|file| !file.is_empty());
                Ok(file.map(|file| cuda::job_id(file.as_bytes())))
            }
            (job, _) => Ok(Some(job).filter(|job| *job != 0)),
        }
    }

    /// As we see them, or else as its shim does: from a container, another one's cgroups are out of sight.
    pub fn memory_limits(&self) -> anyhow::Result<Limits> {
        let error = match self.process.as_ref().map(|process| Limits::of(&process.dir())) {
            Some(Ok(limits)) => return Ok(limits),
            Some(Err(error)) => error.to_string(),
            None => "it is in another container".to_owned(),
        };
        let answer = self.try_connect().and_then(|mut shim| shim.call(&Request::Headroom, PROMPTLY, || true));
        if matches!(answer, Ok(Reply::Unsupported { .. })) {
            return Ok(Limits::of_host()?);
        }
        let Ok(Reply::Headroom { bytes, hugetlb }) = answer else {
            bail!("the cgroup's limit on {self} is unknown: {error}")
        };
        let mut limits = Limits { sees_cgroups: true, ..Limits::of_host()? };
        // Processes out of sight are taken to share one cgroup.
        let limit = Some(PathBuf::from("in another container"));
        limits.ordinary.push(Headroom { bytes, limit: limit.clone() });
        limits.hugetlb.push(Headroom { bytes: hugetlb, limit });
        Ok(limits)
    }

    /// True if it shares memory through the direct engine.
    pub fn has_peers(&self) -> bool {
        self.page().is_some_and(|page| page.has_hazard(Hazard::Shared))
    }

    pub fn is_stopped(&self) -> bool {
        self.process.as_ref().is_some_and(Process::is_stopped)
    }

    /// Has its shim close the connections that hold no lease, since CRIU cannot dump one.
    pub fn drop_clients(&self) {
        if !self.is_stopped()
            && let Some(mut connection) = self.connect()
            && connection.call(&Request::DropClients, PROMPTLY, || true).is_ok()
        {
            connection.hang_up();
        }
    }

    pub fn connect(&self) -> Option<Connection> {
        self.try_connect().ok()
    }

    fn try_connect(&self) -> io::Result<Connection> {
        let open = |socket: Option<&Path>| Connection::open(socket.ok_or(io::ErrorKind::NotFound)?);
        let connection = match (open(self.socket.as_deref()), &self.process, &self.page) {
            // The shim may have made its socket again elsewhere.
            (Err(_), Some(process), PageAccess::Mapped(page)) => open(socket_of(process, page).as_deref()),
            (connection, ..) => connection,
        }?;
        // A process may name any socket on its page, and anyone may have taken a name that was removed.
        let is_its_own = connection.peer_user == self.user || connection.peer_pid == Some(self.pid);
        if is_its_own { Ok(connection) } else { Err(io::ErrorKind::PermissionDenied.into()) }
    }

    /// False only if it is known to have gone.
    pub fn is_alive(&self) -> bool {
        if let Some(process) = &self.process {
            return process.is_alive();
        }
        // A shim makes a socket that was removed again within a second.
        let deadline = Instant::now() + PROMPTLY;
        loop {
            match self.try_connect().map_err(|error| error.kind()) {
                Err(io::ErrorKind::NotFound) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(20))
                }
                outcome => {
                    return !matches!(
                        outcome,
                        Err(io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused)
                    );
                }
            }
        }
    }

    /// True if the pool and the copy threads serve this process, false if the driver copies alone.
    pub fn is_staged(&self) -> bool {
        self.page().is_some_and(|page| !page.notes().any(Note::bypasses_pool))
    }

    /// What moves its bytes, as reports show it. `is_direct` says whether the direct engine moves any.
    pub fn path(&self, is_direct: bool) -> &'static str {
        match (is_direct, self.is_staged()) {
            (true, _) => "direct",
            (false, true) => "staged",
            (false, false) => "driver",
        }
    }

    /// All that it holds on the GPUs in `state`, to show. `None` where NVML cannot see it.
    pub fn gpu_bytes(&self, gpus: &Gpus, state: Option<State>) -> Option<u64> {
        let held = self.held_on(gpus);
        let holds_nothing = (state == Some(State::Checkpointed) && !self.keeps_context())
            || self.page().is_some_and(|page| page.gpus().is_empty());
        (!held.is_empty() || holds_nothing).then(|| held.iter().map(|(_, bytes)| bytes).sum())
    }

    /// As far as NVML says.
    pub fn held_on(&self, gpus: &Gpus) -> Vec<(Uuid, u64)> {
        self.process.as_ref().and_then(|process| gpus.held_by(process.pid).ok()).unwrap_or_default()
    }

    pub fn has_note(&self, wanted: Note) -> bool {
        self.page().is_some_and(|page| page.notes().any(|note| note == wanted))
    }

    pub fn notes(&self) -> Vec<String> {
        match self.page() {
            Some(page) => page.notes().map(|note| note.explanation().to_owned()).collect(),
            None => vec!["it runs without the shim, so the driver copies alone, which is slow; start it with `cuwake run`".into()],
        }
    }
}

fn fetch_page(connection: &mut Connection) -> io::Result<Vec<u8>> {
    match connection.call(&Request::Page, PROMPTLY, || true)? {
        Reply::Page(bytes) => Ok(bytes),
        _ => Err(io::ErrorKind::Unsupported.into()),
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pid {} ({})", self.pid, self.command().as_deref().unwrap_or("in another container"))
    }
}
