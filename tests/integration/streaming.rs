//! Memory that the host cannot hold passes through it to a store, and back.

use std::fs;
use std::process::Command;

use cuwake::abi::page::Field;
use rustix::process::Signal;

use crate::parking::{files_below, listed, store};
use crate::ranks::Ranks;
use crate::rig::{CUWAKE, Finished, MIB, Rig, Running, number, on_each_driver, on_simulator};
use crate::subject::Subject;

/// `cuwake`, on a host that seems to have this much memory free. `None` without the right to make it seem so.
pub fn with_free_memory(rig: &Rig, mebibytes: u64) -> Option<Command> {
    let meminfo = rig.dir.path().join("meminfo");
    fs::write(&meminfo, format!("MemAvailable: {} kB\n", mebibytes << 10)).unwrap();
    let mut command = rig.unshare(&["--mount"])?;
    command.args(["sh", "-c", "mount --bind $0 /proc/meminfo && exec \"$@\""]).arg(meminfo).arg(&*CUWAKE);
    Some(command)
}

/// With room for the driver's image, and not for the direct engine's.
struct ShortHost<'a>(&'a Rig);

impl<'a> ShortHost<'a> {
    fn of(rig: &'a Rig) -> Option<Self> {
        with_free_memory(rig, 0).map(|_| Self(rig))
    }

    fn start(&self, arguments: &str) -> Running {
        let free = if self.0.simulated { 90 } else { 900 };
        Running::start(with_free_memory(self.0, free).unwrap().args(arguments.split(' ')))
    }

    fn cuwake(&self, arguments: &str) -> Finished {
        self.start(arguments).finish()
    }

    fn model(&self) -> Subject {
        let mut subject = self.0.set("CUWAKE_PAGES", "thp").direct_subject("model");
        subject.tell(&format!("weights {}", if self.0.simulated { 48 * MIB } else { 2048 * MIB }));
        subject
    }
}

fn cached(subject: &Subject) -> u64 {
    subject.page().get(Field::BlockCacheBytes)
}

#[test]
fn it_leaves_and_comes_back_without_ever_being_whole_on_the_host() {
    on_each_driver(|rig| {
        let Some(host) = ShortHost::of(rig) else { return };
        let mut subject = host.model();
        host.cuwake("checkpoint model").exits(3, &["more of host memory", "name a store"]);
        store(rig);
        for command in [
            "checkpoint model --json",
            "checkpoint model --json --to",
            "checkpoint model --json --keep-context",
        ] {
            let before = subject.resident_bytes();
            assert!(number(&host.cuwake(command).json()["stored"]["written_bytes"]) > 40 * MIB);
            assert_eq!((cached(&subject), number(&rig.status("model")["gpu_bytes"])), (0, 0));
            assert_eq!(listed(rig, "kind"), ["parked"]);
            host.cuwake("restore model").success();
            // The pool keeps the pages of the driver's own image.
            assert!(subject.resident_bytes() < before + if rig.simulated { 64 } else { 1024 } * MIB);
            assert_eq!((cached(&subject), listed(rig, "kind")), (0, vec!["spare".into()]));
            subject
                .tell("check")
                .tell("free")
                .tell(&format!("weights {}", if rig.simulated { 64 } else { 2048 } * MIB));
        }
    });
}

#[test]
fn where_there_is_room_again_it_comes_back_whole_and_after_any_tool_s_steps() {
    on_simulator(|rig| {
        let Some(host) = ShortHost::of(rig) else { return };
        let (mut subject, _store) = (host.model(), store(rig));
        for (steps, has_room) in
            [("restore unlock", false), ("restore", false), ("restore unlock", true), ("state", true)]
        {
            // Some of it is off the GPU already, with no other copy.
            rig.cuwake("checkpoint model --free 40M").success();
            host.cuwake("checkpoint model").success();
            assert!(rig.status("model")["parked"].is_object());
            rig.outside(subject.pid, steps);
            if has_room { rig.cuwake("restore model") } else { host.cuwake("restore model") }.success();
            subject.tell("check").tell("refill").tell(&format!("weights {}", 48 * MIB));
            subject.tell(&format!("weights {}", 48 * MIB));
        }
    });
}

#[test]
fn a_failure_or_a_killed_command_at_any_step_loses_nothing() {
    on_simulator(|rig| {
        let Some(host) = ShortHost::of(rig) else { return };
        let (mut subject, _store) = (host.model(), store(rig));
        let leaving = [("download", 20), ("unmap", 2), ("checkpoint", 0)].map(|call| ("checkpoint", call));
        let returning = [("restore", 0), ("create", 2), ("upload", 30)].map(|call| ("restore", call));
        for (command, (call, spared)) in leaving.into_iter().chain(returning) {
            for is_killed in [false, true] {
                (command == "restore").then(|| host.cuwake("checkpoint model").success());
                let action = if is_killed { "hold".to_owned() } else { format!("once 999 {spared}") };
                let (fault, running) =
                    (rig.fault(&subject, call, &action), host.start(&format!("{command} model")));
                if is_killed {
                    fault.wait_until_reached();
                    running.signal(Signal::KILL);
                } else {
                    running.finish().exits(1, &["as before"]);
                }
                drop(fault);
                host.cuwake("restore model").success();
                subject.tell("check");
            }
        }
    });
}

#[test]
fn a_chunk_that_is_missing_halfway_keeps_it_checkpointed_until_it_is_there_again() {
    on_simulator(|rig| {
        let Some(host) = ShortHost::of(rig) else { return };
        let (mut subject, store) = (host.model(), store(rig));
        host.cuwake("checkpoint model").success();
        let (chunks, aside) = (files_below(&store.join("chunks")), rig.dir.path().join("aside"));
        for chunk in chunks.iter().step_by(15) {
            fs::rename(chunk, &aside).unwrap();
            host.cuwake("restore model").exits(1, &["nothing is lost", "checkpointed, as before"]);
            fs::rename(&aside, chunk).unwrap();
        }
        host.cuwake("checkpoint model").success();
        assert_eq!(number(&rig.status("model")["gpu_bytes"]), 0);
        host.cuwake("restore model").success();
        subject.tell("check");
    });
}

#[test]
fn ranks_stream_with_what_they_share() {
    on_simulator(|rig| {
        let Some(host) = ShortHost::of(rig) else { return };
        store(rig.set("CUWAKE_PAGES", "thp"));
        for how in ["vmm", "host"] {
            let mut ranks = Ranks::start_with(rig, 2, how, 4, 32);
            ranks.assert_intact();
            assert!(host.cuwake("checkpoint ranks --json").json()["stored"].is_object());
            host.cuwake("restore ranks").success();
            ranks.assert_intact();
        }
    });
}
