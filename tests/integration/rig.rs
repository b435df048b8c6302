//! A private runtime directory and, on the simulated driver, a private set of GPUs.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, Mutex, Once, PoisonError};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use cuwake::os::host_memory::Limits;
use cuwake::os::runtime_dir::user_id;
use serde_json::Value;
use tempfile::TempDir;

use crate::subject::Subject;

pub const MIB: u64 = 1 << 20;
/// Only a hung test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The tests can be built on one host and run on another, from the root of a checkout.
pub static CUWAKE: LazyLock<PathBuf> = LazyLock::new(|| {
    env::var_os("TEST_CUWAKE")
        .map_or(env!("CARGO_BIN_EXE_cuwake").into(), |path| fs::canonicalize(path).unwrap())
});
static BUILD_DIR: LazyLock<PathBuf> = LazyLock::new(|| {
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("programs");
    fs::create_dir_all(&dir).unwrap();
    dir
});
pub static SHIM: LazyLock<String> = LazyLock::new(|| library_path(&["lib"]));
pub static SIMULATOR: LazyLock<String> = LazyLock::new(|| library_path(&["lib", "--simulate"]));

fn library_path(arguments: &[&str]) -> String {
    finish(Command::new(&*CUWAKE).args(arguments).env("XDG_DATA_HOME", &*BUILD_DIR))
        .success()
        .stdout
        .trim()
        .to_owned()
}

fn wants(driver: &str) -> bool {
    env::var("TEST_DRIVER").map_or(true, |only| only == driver)
}

/// Runs `test` on the simulated driver, then on the real one if this host has a GPU.
pub fn on_each_driver(test: impl Fn(&Rig)) {
    on_simulator(&test);
    if_there_is_a_gpu(test);
}

/// For a test that has no other driver to run on. No CI has a GPU, so even there it is only skipped.
pub fn on_real_gpu(test: impl FnOnce(&Rig)) {
    if !if_there_is_a_gpu(test) {
        report_skipped("a GPU");
    }
}

fn if_there_is_a_gpu(test: impl FnOnce(&Rig)) -> bool {
    static REAL_GPU: Mutex<()> = Mutex::new(());
    let has_gpu = Path::new("/dev/nvidiactl").exists();
    assert!(has_gpu || wants("sim"), "TEST_DRIVER asks for the real driver, and there is no GPU");
    if has_gpu && wants("real") {
        let _alone = REAL_GPU.lock().unwrap_or_else(PoisonError::into_inner);
        test(&Rig::new(false));
    }
    has_gpu && wants("real")
}

pub fn on_simulator(test: impl FnOnce(&Rig)) {
    if wants("sim") {
        test(&Rig::new(true));
    }
}

/// Says what a test lacks. CI installs everything, so there it fails instead.
pub fn skip(what: &str) {
    assert!(env::var_os("TEST_SKIP_NOTHING").is_none(), "this test needs {what}");
    report_skipped(what);
}

pub fn report_skipped(what: &str) {
    // Straight to stderr, which the test runner does not capture.
    let _ = std::io::Write::write_all(
        &mut std::io::stderr(),
        format!("skipped a test that needs {what}\n").as_bytes(),
    );
}

/// Compiles a C file once, links it to the driver if it needs that, and returns the result's path.
pub fn build(source: &str, name: &str, flags: &[&str]) -> String {
    build_alone(
        source,
        name,
        &[flags, &["-Wl,--as-needed", "-ldl", "-L", &SIMULATOR, "-l:libcuda.so.1"]].concat(),
    )
}

pub fn build_alone(source: &str, name: &str, flags: &[&str]) -> String {
    static BUILT: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let output = BUILD_DIR.join(name).display().to_string();
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    if !built.contains(&output) {
        let kernels = format!("-DKERNELS={:?}", fs::canonicalize("tests/programs/kernels.ptx").unwrap());
        let draft = format!("{output}.{}", std::process::id());
        let mut cc = Command::new("cc");
        cc.args(["-O1", "-Wall", "-Wextra", "-Werror", "-pthread", &kernels, source, "-o", &draft])
            .args(flags);
        finish(&mut cc).success();
        fs::rename(draft, &output).unwrap();
        built.push(output.clone());
    }
    output
}

pub fn program(name: &str) -> String {
    build(&format!("tests/programs/{name}.c"), name, &[])
}

pub fn counter_example() -> String {
    build("examples/counter.c", "counter", &[])
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(3));
    }
}

#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn success(self) -> Self {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self
    }

    /// Asserts the exit code, and that stderr says each of these things.
    #[track_caller]
    pub fn exits(self, code: i32, phrases: &[&str]) -> Self {
        assert_eq!(self.code, Some(code), "{self:#?}");
        for phrase in phrases {
            assert!(self.stderr.contains(phrase), "expected {phrase:?} in:\n{}", self.stderr);
        }
        self
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.success().stdout).unwrap()
    }
}

/// A command in the background. It is killed if the test ends first.
pub struct Running {
    child: Child,
    output: [tempfile::NamedTempFile; 2],
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let output = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let [stdout, stderr] = output.each_ref().map(|file| file.reopen().unwrap());
        Self { child: command.stdin(Stdio::null()).stdout(stdout).stderr(stderr).spawn().unwrap(), output }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: rustix::process::Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(&self.output[1]).unwrap()
    }

    #[track_caller]
    pub fn wait_to_say(&self, phrase: &str) {
        wait_until(&format!("it says {phrase:?}"), || self.stderr().contains(phrase));
    }

    /// For a command that prints `http://ADDRESS` once it listens.
    #[track_caller]
    pub fn address(&mut self) -> std::net::SocketAddr {
        let find = |text: String| text.split_once("http://")?.1.split_once('/')?.0.parse().ok();
        wait_until("it listens", || find(self.stderr()).is_some() || self.is_done());
        find(self.stderr()).unwrap_or_else(|| panic!("{}", self.stderr()))
    }

    pub fn is_done(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub fn finish(mut self) -> Finished {
        wait_until("the command ends", || self.is_done());
        let [stdout, stderr] = self.output.each_ref().map(|file| fs::read_to_string(file).unwrap());
        Finished { code: self.child.wait().unwrap().code(), stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("a command in the background had said:\n{}", self.stderr());
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[track_caller]
pub fn finish(command: &mut Command) -> Finished {
    Running::start(command).finish()
}

/// CRIU cannot dump a session with no number, or a descriptor from elsewhere, and some runners hand those down.
fn part_from_the_runner() {
    let myself = procfs::process::Process::myself().unwrap();
    if myself.stat().unwrap().session == 0 {
        let _ = rustix::process::setsid();
    }
    for descriptor in myself.fd().unwrap().flatten().filter(|descriptor| descriptor.fd > 2) {
        // SAFETY: it takes no pointer, and every descriptor that the tests open themselves has this flag.
        unsafe { libc::fcntl(descriptor.fd, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
}

pub struct Rig {
    pub dir: TempDir,
    pub simulated: bool,
    variables: Mutex<BTreeMap<String, OsString>>,
}

impl Rig {
    fn new(simulated: bool) -> Self {
        static PARTED: Once = Once::new();
        PARTED.call_once(part_from_the_runner);
        let rig = Self { dir: tempfile::tempdir_in("/tmp").unwrap(), simulated, variables: Mutex::default() };
        rig.set("CUWAKE_RUNTIME_DIR", rig.runtime_dir()).set("XDG_DATA_HOME", &*BUILD_DIR);
        if simulated {
            rig.set("LD_LIBRARY_PATH", &*SIMULATOR).set("CUWAKE_SIM_DIR", rig.dir.path());
            // Small, and like the real one no multiple of the page size.
            rig.set("CUWAKE_SIM_CONTEXT", (16 * MIB + 2192).to_string());
        }
        rig
    }

    pub fn runtime_dir(&self) -> PathBuf {
        self.dir.path().join("run")
    }

    pub fn files_left(&self) -> Vec<PathBuf> {
        fs::read_dir(self.runtime_dir()).into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
    }

    /// The live processes that were started with this rig's variables.
    pub fn processes(&self) -> Vec<i32> {
        let is_ours = |process: &procfs::process::Process| {
            let dir = process.environ().ok().and_then(|mut all| all.remove(OsStr::new("CUWAKE_RUNTIME_DIR")));
            dir.is_some_and(|dir| dir == self.runtime_dir())
        };
        procfs::process::all_processes()
            .unwrap()
            .flatten()
            .filter(is_ours)
            .map(|process| process.pid)
            .collect()
    }

    /// Sets a variable for every command from now on.
    pub fn set(&self, name: &str, value: impl AsRef<OsStr>) -> &Self {
        self.variables.lock().unwrap().insert(name.to_owned(), value.as_ref().to_owned());
        self
    }

    pub fn variable(&self, name: &str) -> OsString {
        self.variables.lock().unwrap()[name].clone()
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        for (name, _) in env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("CUWAKE_")) {
            command.env_remove(name);
        }
        command.envs(&*self.variables.lock().unwrap());
        command
    }

    pub fn preloaded(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.command(program);
        command.env("LD_PRELOAD", &*SHIM);
        command
    }

    pub fn start_cuwake(&self, arguments: &str) -> Running {
        Running::start(self.command(&*CUWAKE).args(arguments.split_whitespace()))
    }

    #[track_caller]
    pub fn cuwake(&self, arguments: &str) -> Finished {
        self.start_cuwake(arguments).finish()
    }

    /// The test program under `cuwake run`, before it has started CUDA.
    pub fn launch(&self, name: &str) -> Subject {
        Subject::start(self.command(&*CUWAKE).args(["run", "--name", name, "--", &program("subject")]))
    }

    /// The test program with some data on the GPU.
    pub fn subject(&self, name: &str) -> Subject {
        self.launch(name).loaded()
    }

    /// The same under the direct engine, with two more blocks of data.
    pub fn direct_subject(&self, name: &str) -> Subject {
        let mut subject = self.set("CUWAKE_ENGINE", "direct").subject(name);
        subject.tell(&format!("random {}", 20 * MIB + 4104)).tell(&format!("random {}", 16 * MIB));
        subject
    }

    /// A target whose ranks are the children of the first, each on its own GPU.
    pub fn ranks<const N: usize>(&self, name: &str) -> [Subject; N] {
        let mut ranks = vec![self.set("CUWAKE_SIM_GPUS", N.to_string()).subject(name)];
        for gpu in 1..N {
            let rank = ranks[0].spawn(self).loaded_on(gpu);
            ranks.push(rank);
        }
        ranks.try_into().ok().unwrap()
    }

    /// A directory for `PATH` that holds a link named `cuda-checkpoint`.
    pub fn link_dir(&self) -> PathBuf {
        let dir = self.dir.path().join("bin");
        if fs::create_dir(&dir).is_ok() {
            std::os::unix::fs::symlink(&*CUWAKE, dir.join("cuda-checkpoint")).unwrap();
        }
        dir
    }

    #[track_caller]
    pub fn cuda_checkpoint(&self, arguments: &str) -> Finished {
        finish(self.command(self.link_dir().join("cuda-checkpoint")).args(arguments.split_whitespace()))
    }

    /// `unshare` with these flags, if this host allows it.
    pub fn unshare(&self, flags: &[&str]) -> Option<Command> {
        let command = || {
            let mut command = self.command("unshare");
            command.args(flags);
            command
        };
        let is_allowed = command().arg("true").output().is_ok_and(|output| output.status.success());
        is_allowed.then(command).or_else(|| {
            skip("the right to make namespaces");
            None
        })
    }

    pub fn subject_without_shim(&self) -> Subject {
        Subject::start(&mut self.command(program("subject"))).loaded()
    }

    pub fn statuses(&self, target: impl std::fmt::Display) -> Vec<Value> {
        let mut all = self.cuwake(&format!("status --json {target}")).json()["processes"].take();
        // Root is shown every other user's processes, those of other tests among them.
        let own = self.processes();
        let is_own =
            |status: &Value| status["uid"] == user_id() || own.iter().any(|pid| status["pid"] == *pid);
        all.as_array_mut().unwrap().drain(..).filter(is_own).collect()
    }

    #[track_caller]
    pub fn status(&self, target: impl std::fmt::Display) -> Value {
        let [status] = self.statuses(target).try_into().unwrap();
        status
    }

    pub fn status_of(&self, pid: u32) -> Value {
        self.statuses("").into_iter().find(|status| status["pid"] == pid).unwrap()
    }

    /// A process without the shim is shown as busy whenever the driver is slow to answer.
    #[track_caller]
    pub fn wait_for_state(&self, pid: u32, state: &str) {
        wait_until(state, || self.status_of(pid)["state"] == state);
    }

    /// The driver's own answers to these steps, asked for by a process that is not cuwake.
    pub fn outside(&self, pid: u32, steps: &str) -> String {
        let answers = finish(self.command(program("outside")).arg(pid.to_string()).args(steps.split(' ')));
        answers.success().stdout.trim().to_owned()
    }

    pub fn state(&self, subject: &Subject) -> String {
        self.outside(subject.pid, "state")
    }

    /// Off the GPU and back, with every byte checked. Returns the status in between.
    #[track_caller]
    pub fn cycle(&self, subject: &mut Subject) -> Value {
        self.cuwake(&format!("checkpoint {}", subject.pid)).success();
        let parked = self.status(subject.pid);
        assert_eq!(parked["state"], "checkpointed");
        self.cuwake(&format!("restore {}", subject.pid)).success();
        subject.assert_intact();
        parked
    }

    /// Makes the simulated driver misbehave at a phase, until the fault is dropped. See `sim/faults.rs`.
    pub fn fault(&self, subject: &Subject, phase: &str, action: &str) -> Fault<'_> {
        self.fault_in(subject.pid, phase, action)
    }

    pub fn fault_in(&self, pid: u32, phase: &str, action: &str) -> Fault<'_> {
        let path = self.dir.path().join(format!("fault-{pid}-{phase}"));
        self.record_events();
        fs::write(&path, action).unwrap();
        Fault { rig: self, path, event: format!("{pid} {phase}") }
    }

    pub fn record_events(&self) {
        fs::write(self.dir.path().join("events"), "").unwrap();
    }

    /// The phases that simulated processes have reached since that or the last `fault`, as `PID PHASE`.
    pub fn events(&self) -> Vec<String> {
        fs::read_to_string(self.dir.path().join("events")).unwrap().lines().map(String::from).collect()
    }
}

pub struct Fault<'a> {
    rig: &'a Rig,
    path: PathBuf,
    event: String,
}

impl Fault<'_> {
    /// For `once`.
    pub fn is_spent(&self) -> bool {
        !self.path.exists()
    }

    /// By as many threads.
    pub fn times_reached(&self) -> usize {
        self.rig.events().iter().filter(|event| **event == self.event).count()
    }

    #[track_caller]
    pub fn wait_until_reached(&self) {
        wait_until(&self.event, || self.rig.events().contains(&self.event));
    }
}

impl Drop for Fault<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// The UUID of a simulated GPU.
pub fn simulated_gpu(index: u8) -> String {
    cuwake::abi::cuda::Uuid([0x11 * (index + 1); 16]).to_string()
}

pub fn free_hugetlb() -> u64 {
    Limits::of(Path::new("/proc/self")).unwrap().free_hugetlb()
}

pub fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is no number"))
}
