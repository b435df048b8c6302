//! One CUDA process of a target.

use std::ffi::OsStr;
use std::fmt;
use std::io;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Connection, Process};
use crate::cli::driver;
use crate::common::cuda::{CudaError, JOB_VARIABLE, State};
use crate::common::page::{Field, MappedPage, Note, Page, Text};
use crate::common::protocol::{Reply, Request};

/// How long a shim gets for a request that does not involve the driver.
pub const PROMPTLY: Duration = Duration::from_secs(2);

pub struct Member {
    /// `None` for a process that shares our runtime directory but not our pid namespace.
    pub process: Option<Process>,
    /// As we see it if we can, else as the process does.
    pub pid: i32,
    pub socket: Option<PathBuf>,
    page: PageAccess,
}

enum PageAccess {
    NoShim,
    Mapped(MappedPage),
    /// Asked for over the socket each time. This is the first answer.
    Copied(Box<Page>),
}

pub enum PageView<'a> {
    Borrowed(&'a Page),
    Fresh(Box<Page>),
}

impl Deref for PageView<'_> {
    type Target = Page;

    fn deref(&self) -> &Page {
        match self {
            Self::Borrowed(page) => page,
            Self::Fresh(page) => page,
        }
    }
}

impl Member {
    /// The process, if it has started CUDA under the shim. This never touches the socket.
    pub fn with_shim(process: &Process) -> Option<Self> {
        let page = process.status_page()?;
        let socket =
            page.text(Text::Socket).map(|path| process.dir().join("root").join(path.trim_start_matches('/')));
        Some(Self {
            pid: process.pid,
            process: Some(process.clone()),
            socket,
            page: PageAccess::Mapped(page),
        })
    }

    /// The process, if the driver says that it has started CUDA.
    pub fn without_shim(process: &Process) -> anyhow::Result<Option<Self>> {
        // One that we may not ask is kept, so that the command fails and does not leave it on the GPU.
        let uses_cuda = process.may_use_cuda()
            && match driver::api()?.restore_thread(process.pid) {
                Err(CudaError::OPERATING_SYSTEM) => process.is_off_limits(),
                answer => answer.is_ok(),
            };
        Ok(uses_cuda.then(|| Self::bare(process)))
    }

    /// A process that is known to use CUDA, and has no shim.
    pub fn bare(process: &Process) -> Self {
        Self { pid: process.pid, process: Some(process.clone()), socket: None, page: PageAccess::NoShim }
    }

    /// Whatever listens on `socket`.
    pub fn behind(socket: PathBuf) -> io::Result<Self> {
        let mut connection = Connection::open(&socket)?;
        let process = connection.peer_pid.and_then(Process::find);
        if let Some(member) = process.as_ref().and_then(Self::with_shim) {
            return Ok(Self { socket: Some(socket), ..member });
        }
        let page = fetch_page(&mut connection)?;
        let pid = process.as_ref().map_or(page.get(Field::Pid) as i32, |process| process.pid);
        Ok(Self { process, pid, socket: Some(socket), page: PageAccess::Copied(page) })
    }

    /// The status page as it is now. `None` without the shim.
    pub fn page(&self) -> Option<PageView<'_>> {
        match &self.page {
            PageAccess::NoShim => None,
            PageAccess::Mapped(page) => Some(PageView::Borrowed(page)),
            PageAccess::Copied(first) => {
                let fresh = self.connect().and_then(|mut connection| fetch_page(&mut connection).ok());
                Some(fresh.map_or(PageView::Borrowed(first), PageView::Fresh))
            }
        }
    }

    /// A word of the status page; 0 without the shim.
    pub fn field(&self, field: Field) -> u64 {
        self.page().map_or(0, |page| page.get(field))
    }

    /// Every command takes its turns in this order, so that none can deadlock with another.
    pub fn turn_order(&self) -> (i32, Option<&OsStr>) {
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
        self.page().is_none_or(|page| !page.gpus().is_empty() || page.get(Field::ImageBytes) > 0)
    }

    /// What it is in truth, when the driver or the status page calls it `state`.
    pub fn state_behind(&self, state: State) -> State {
        match state {
            State::Checkpointed if self.field(Field::Lost) != 0 => State::Failed,
            State::Running if self.field(Field::DirectAway) > 0 => State::Restoring,
            state => state,
        }
    }

    /// The size of the image that it holds in `state`: what a restore needs on the GPU.
    pub fn image_bytes(&self, state: Option<State>) -> u64 {
        let is_on_gpu = matches!(state, Some(State::Running | State::Locked));
        self.field(Field::DirectAway) + if is_on_gpu { 0 } else { self.field(Field::ImageBytes) }
    }

    pub fn is_in_job(&self) -> bool {
        match self.page() {
            Some(page) => page.get(Field::InJob) != 0,
            None => self.process.as_ref().and_then(|process| process.variable(JOB_VARIABLE)).is_some(),
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.process.as_ref().is_some_and(Process::is_stopped)
    }

    pub fn connect(&self) -> Option<Connection> {
        Connection::open(self.socket.as_ref()?).ok()
    }

    pub fn is_alive(&self) -> bool {
        self.process.as_ref().map_or_else(|| self.connect().is_some(), Process::is_alive)
    }

    /// True if the pool and the crew serve this process, false if the driver copies alone.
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

fn fetch_page(connection: &mut Connection) -> io::Result<Box<Page>> {
    match connection.call(&Request::Page, PROMPTLY, || true)? {
        Reply::Page(bytes) => Ok(Box::new(Page::from_bytes(&bytes))),
        _ => Err(io::ErrorKind::Unsupported.into()),
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pid {} ({})", self.pid, self.command().as_deref().unwrap_or("in another container"))
    }
}
