//! A handle on `tests/programs/subject.c`, or any program that answers in lines.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};

use cuwake::abi::page::Page;
use rustix::process::{Pid, Signal};
use tempfile::NamedTempFile;

use crate::rig::{MIB, PATIENCE, Rig, wait_until};

pub struct Subject {
    pub pid: u32,
    child: Option<Child>,
    requests: Option<Box<dyn Write + Send>>,
    answers: Receiver<String>,
    stderr: NamedTempFile,
}

fn lines_of(source: impl Read + Send + 'static) -> Receiver<String> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        BufReader::new(source).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    receiver
}

impl Subject {
    pub fn start(command: &mut Command) -> Self {
        let stderr = NamedTempFile::new().unwrap();
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(stderr.reopen().unwrap())
            .spawn()
            .unwrap();
        let (requests, answers) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
        Self {
            pid: child.id(),
            child: Some(child),
            requests: Some(Box::new(requests)),
            answers: lines_of(answers),
            stderr,
        }
    }

    /// Starts another copy of the program as this one's child.
    pub fn spawn(&mut self, rig: &Rig) -> Self {
        let pipes = tempfile::tempdir_in(&rig.dir).unwrap().keep().join("pipe");
        let [requests, answers] = ["in", "out"].map(|end| pipes.with_extension(end));
        for path in [&requests, &answers] {
            rustix::fs::mkfifoat(rustix::fs::CWD, path, 0o600.into()).unwrap();
        }
        let pid = self.ask(&format!("spawn {}", pipes.display())).parse().unwrap();
        let requests = File::options().write(true).open(requests).unwrap();
        let answers = lines_of(File::open(answers).unwrap());
        Self {
            pid,
            child: None,
            requests: Some(Box::new(requests)),
            answers,
            stderr: NamedTempFile::new().unwrap(),
        }
    }

    pub fn loaded(self) -> Self {
        self.loaded_on(0)
    }

    /// A context, 20 MiB of random data in uneven blocks, and 24 MiB of zeros between them.
    pub fn loaded_on(mut self, gpu: usize) -> Self {
        self.tell(&format!("context {gpu}"));
        self.tell(&format!("random {}", 13 * MIB + 4104))
            .tell(&format!("zeros {}", 24 * MIB))
            .tell(&format!("random {}", 7 * MIB));
        self
    }

    #[track_caller]
    pub fn next_line(&self) -> String {
        self.answers
            .recv_timeout(PATIENCE)
            .unwrap_or_else(|error| panic!("{error}; stderr: {}", self.stderr()))
    }

    /// For a request that gets no answer.
    pub fn send(&mut self, request: &str) {
        writeln!(self.requests.as_mut().unwrap(), "{request}").unwrap();
    }

    #[track_caller]
    pub fn ask(&mut self, request: &str) -> String {
        self.send(request);
        self.next_line()
    }

    #[track_caller]
    pub fn tell(&mut self, request: &str) -> &mut Self {
        assert_eq!(self.ask(request), "0", "the answer to {request:?}");
        self
    }

    /// Checks every byte, then writes new ones, so that old bytes cannot pass the next check.
    #[track_caller]
    pub fn assert_intact(&mut self) {
        self.tell("check").tell("refill");
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_raw(self.pid as i32).unwrap(), signal).unwrap();
    }

    pub fn stop(&self) {
        self.signal(Signal::STOP);
        let is_stopped = |task: &std::path::Path| {
            fs::read_to_string(task.join("status")).map_or(true, |status| status.contains("(stopped)"))
        };
        wait_until("every thread has stopped", || self.threads().iter().all(|(_, task)| is_stopped(task)));
    }

    /// For a change that the shim would race, such as to its socket.
    pub fn while_stopped(&self, change: impl FnOnce()) {
        self.stop();
        change();
        self.signal(Signal::CONT);
    }

    /// Closes its stdin, and waits for it to exit by itself.
    pub fn finish(mut self) {
        self.requests = None;
        let child = self.child.as_mut().unwrap();
        wait_until("the program exits", || child.try_wait().unwrap().is_some());
        assert!(child.wait().unwrap().success());
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        let child = self.child.as_mut().unwrap();
        wait_until("the program exits", || child.try_wait().unwrap().is_some());
        child.wait().unwrap().code()
    }

    /// The name and directory of each thread.
    pub fn threads(&self) -> Vec<(String, std::path::PathBuf)> {
        let tasks =
            fs::read_dir(format!("/proc/{}/task", self.pid)).unwrap().flatten().map(|task| task.path());
        tasks
            .filter_map(|task| Some((fs::read_to_string(task.join("comm")).ok()?.trim().to_owned(), task)))
            .collect()
    }

    pub fn descriptors(&self) -> Vec<String> {
        descriptors_of(self.pid)
    }

    pub fn page(&self) -> Page {
        Page::from_bytes(&fs::read(self.status_page()).unwrap())
    }

    pub fn status_page(&self) -> std::path::PathBuf {
        let mut paths = fs::read_dir(format!("/proc/{}/fd", self.pid)).unwrap().flatten().map(|fd| fd.path());
        paths
            .find(|path| {
                fs::read_link(path).is_ok_and(|link| link.to_string_lossy().contains("cuwake-status"))
            })
            .unwrap()
    }

    pub fn resident_bytes(&self) -> u64 {
        let rollup = fs::read_to_string(format!("/proc/{}/smaps_rollup", self.pid)).unwrap();
        let sizes =
            rollup.lines().filter(|line| line.starts_with("Rss:") || line.starts_with("Private_Hugetlb:"));
        sizes.map(|line| line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() << 10).sum()
    }

    /// Waits until the threads that served the last command have ended.
    pub fn settle(&self) {
        wait_until("no client is served", || self.threads().iter().all(|(name, _)| name != "cuwake-client"));
    }
}

pub fn descriptors_of(pid: u32) -> Vec<String> {
    let links = fs::read_dir(format!("/proc/{pid}/fd"))
        .unwrap()
        .flatten()
        .filter_map(|fd| fs::read_link(fd.path()).ok());
    links.map(|link| link.display().to_string()).collect()
}

/// Children die with their parent, by a death signal that the program sets.
impl Drop for Subject {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}
