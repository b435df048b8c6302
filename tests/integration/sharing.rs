//! Memory and events that processes share through the direct engine outlast a checkpoint.

use rustix::process::Signal;

use crate::rig::{MIB, Rig, SHIM, build, number, on_each_driver, on_simulator, program, wait_until};
use crate::subject::Subject;

fn sharer(rig: &Rig, name: &str, engine: &str) -> Subject {
    let mut sharer = Subject::start(
        rig.preloaded(program("sharer")).env("CUWAKE_NAME", name).env("CUWAKE_ENGINE", engine),
    );
    sharer.tell("context 0");
    sharer
}

fn pair(rig: &Rig) -> [Subject; 2] {
    ["pair"; 2].map(|name| sharer(rig, name, "direct"))
}

/// Makes a block in `exporter`, fills it from seed 1, and has `importer` map it. It must be the next block in both.
fn share(exporter: &mut Subject, importer: &mut Subject, block: usize, kind: &str, bytes: u64) {
    exporter.tell(&format!("{kind} {bytes}")).tell(&format!("fill {block} 1"));
    if kind == "allocate" {
        importer.tell(&format!("open {}", exporter.ask(&format!("handle {block}"))));
    } else {
        exporter.tell(&format!("send {block} {}", importer.pid));
        importer.tell("receive");
    }
}

/// Both find `seed`'s data in the block, and each sees what the other writes. It ends with `seed + 2`.
#[track_caller]
fn assert_shared(a: &mut Subject, b: &mut Subject, block: usize, seed: u64) {
    a.tell(&format!("check {block} {seed}"));
    b.tell(&format!("check {block} {seed}")).tell(&format!("fill {block} {}", seed + 1));
    a.tell(&format!("check {block} {}", seed + 1)).tell(&format!("fill {block} {}", seed + 2));
    b.tell(&format!("check {block} {}", seed + 2));
}

/// Returns how much the direct engine took in all.
#[track_caller]
fn cycle(rig: &Rig, name: &str) -> u64 {
    let report = rig.cuwake(&format!("checkpoint --json {name}")).json();
    rig.statuses(name).iter().for_each(|status| assert_eq!(status["gpu_bytes"], 0, "{status}"));
    rig.cuwake(&format!("restore {name}")).success();
    report["processes"].as_array().unwrap().iter().map(|process| number(&process["direct_bytes"])).sum()
}

#[test]
fn every_kind_of_memory_is_saved_once_and_is_still_shared_in_both_directions() {
    on_each_driver(|rig| {
        let [mut a, mut b] = pair(rig);
        let unshared = cycle(rig, "pair");
        let kinds = [("device", 4 * MIB), ("host", 2 * MIB), ("allocate", 20 * MIB), ("allocate", MIB / 2)];
        for (index, (kind, bytes)) in kinds.into_iter().enumerate() {
            share(&mut a, &mut b, 2 * index, kind, bytes);
            share(&mut b, &mut a, 2 * index + 1, kind, bytes);
        }
        for seed in [1, 3, 5] {
            assert_eq!(cycle(rig, "pair") - unshared, 2 * (4 + 2 + 20 + 2) * MIB);
            (0..8).for_each(|block| assert_shared(&mut a, &mut b, block, seed));
        }
        assert_eq!((a.stderr(), b.stderr()), Default::default());
    });
}

#[test]
fn a_handle_from_before_a_checkpoint_opens_after_it() {
    on_each_driver(|rig| {
        let [mut a, mut b] = pair(rig);
        a.tell(&format!("device {}", 2 * MIB)).tell("fill 0 1").tell(&format!("send 0 {}", b.pid));
        let (memory, event) = (a.tell("allocate 4096").tell("fill 1 1").ask("handle 1"), a.ask("event"));
        cycle(rig, "pair");
        b.tell("receive").tell(&format!("open {memory}")).tell(&format!("open-event {event}"));
        (0..2).for_each(|block| assert_shared(&mut a, &mut b, block, 1));
        a.tell("fill-slowly 0 9");
        b.tell("wait").tell("check 0 9");
    });
}

#[test]
fn an_event_still_orders_the_work_of_two_processes() {
    on_each_driver(|rig| {
        let [mut a, mut b] = pair(rig);
        share(&mut a, &mut b, 0, "device", 2 * MIB);
        b.tell(&format!("open-event {}", a.ask("event")));
        for seed in [2, 4] {
            cycle(rig, "pair");
            a.tell(&format!("fill-slowly 0 {seed}"));
            b.tell("wait").tell(&format!("check 0 {seed}")).tell(&format!("fill-slowly 0 {}", seed + 1));
            a.tell("wait").tell(&format!("check 0 {}", seed + 1));
        }
        let handle = a.ask("event");
        a.tell("destroy-event");
        cycle(rig, "pair");
        b.tell("wait").tell("destroy-event").tell(&format!("open-event {handle}")).tell("wait");
        // An exporter that leaves only an event takes nothing with it.
        b.tell("unmap 0").tell(&format!("open-event {}", a.ask("event")));
        drop(a);
        cycle(rig, "pair");
        b.tell("wait").tell("destroy-event");
    });
}

#[test]
fn legacy_handles_open_and_close_as_the_driver_s_do() {
    on_each_driver(|rig| {
        let [mut a, mut b] = pair(rig);
        // Neighbours in one slab.
        let handles = [0, 1].map(|block| {
            a.tell("allocate 1000")
                .tell(&format!("fill {block} {}", block + 1))
                .ask(&format!("handle {block}"))
        });
        assert_eq!(a.ask(&format!("open {}", handles[0])), "201");
        [0, 1, 1].into_iter().for_each(|block| _ = b.tell(&format!("open {}", handles[block])));
        assert_eq!(
            [b.ask("same 0 1"), b.ask("same 1 2"), b.ask("free 0"), a.ask("close 0")],
            ["0", "1", "1", "1"]
        );
        cycle(rig, "pair");
        b.tell("check 0 1").tell("close 1").tell("check 2 2").tell("close 2");
        assert_eq!(b.ask("close 2"), "1");
        // The end of its context closes the other, so each can move alone.
        b.tell("reset");
        [a.pid, b.pid].iter().for_each(|pid| _ = rig.cuwake(&format!("checkpoint {pid}")).success());
    });
}

#[test]
fn memory_lasts_for_as_long_as_anyone_holds_it_and_no_longer() {
    on_each_driver(|rig| {
        let ([mut a, mut b], mut c) = (pair(rig), sharer(rig, "pair", "direct"));
        let free = |sharer: &mut Subject| sharer.ask("free-bytes").parse::<u64>().unwrap();
        let before = free(&mut a);
        // Only a descriptor on its way holds it, and then an import that is passed on.
        a.tell(&format!("device {}", 64 * MIB))
            .tell("fill 0 1")
            .tell(&format!("send 0 {}", b.pid))
            .tell("unmap 0");
        cycle(rig, "pair");
        b.tell("receive").tell(&format!("send 0 {}", c.pid));
        c.tell("receive");
        cycle(rig, "pair");
        assert_shared(&mut b, &mut c, 0, 1);
        b.tell("unmap 0");
        assert!(free(&mut a) < before - 32 * MIB);
        drop(c);
        wait_until("the memory is freed", || free(&mut a) > before - 32 * MIB);
    });
}

#[test]
fn a_thread_that_uses_shared_host_memory_waits_and_loses_no_write() {
    on_each_driver(|rig| {
        let [mut a, mut b] = pair(rig);
        share(&mut a, &mut b, 0, "host", 2 * MIB);
        a.tell("fill 0 0").tell("touch 0");
        b.tell("touch 0");
        cycle(rig, "pair");
        // The program's own handler goes on top of ours, and still gets the faults that are not ours.
        b.tell("catch");
        cycle(rig, "pair");
        let touches: u64 = [&mut a, &mut b].map(|it| it.ask("touches").parse::<u64>().unwrap()).iter().sum();
        assert_eq!(b.ask("word 0"), touches.to_string());
        for (sharer, code) in [(&mut b, Some(7)), (&mut a, None)] {
            sharer.tell("unmap 0").send("word 0");
            assert_eq!(sharer.exit_code(), code);
        }
    });
}

#[test]
fn host_memory_that_no_other_process_has_is_moved_by_the_direct_engine_and_refused_by_the_staged() {
    on_each_driver(|rig| {
        let [mut direct, mut staged] = ["direct", "staged"].map(|engine| sharer(rig, engine, engine));
        for sharer in [&mut direct, &mut staged] {
            sharer.tell(&format!("host {}", 2 * MIB)).tell("fill 0 0").tell("touch 0");
        }
        (0..2).for_each(|_| _ = cycle(rig, "direct"));
        rig.cuwake("checkpoint staged").exits(3, &["host memory from the VMM API", "--engine direct"]);
        for (sharer, name) in [(&mut direct, "direct"), (&mut staged, "staged")] {
            rig.cuda_checkpoint(&format!("--toggle --pid {}", sharer.pid)).exits(1, &["cannot bring back"]);
            assert_eq!(sharer.ask("touches"), sharer.ask("word 0"));
            sharer.tell("unmap 0");
            cycle(rig, name);
            sharer.tell(&format!("host {}", 2 * MIB));
            assert_eq!(rig.outside(sharer.pid, "lock checkpoint unlock"), "0 2 0");
        }
    });
}

#[test]
fn a_peer_outside_the_target_is_refused_by_its_pid_until_it_lets_go() {
    on_each_driver(|rig| {
        let [mut exporter, mut importer] = ["exporter", "importer"].map(|name| sharer(rig, name, "direct"));
        share(&mut exporter, &mut importer, 0, "device", 2 * MIB);
        for (name, peer) in [("exporter", importer.pid), ("importer", exporter.pid)] {
            rig.cuwake(&format!("checkpoint {name}"))
                .exits(3, &["shares GPU memory with", &peer.to_string()]);
            rig.cuda_checkpoint(&format!("--toggle --pid {peer}"))
                .exits(1, &["shares with other", "cuwake checkpoint"]);
        }
        // Not even force takes memory from under a peer.
        rig.cuwake("checkpoint exporter --force").exits(1, &["running, as before"]);
        assert!(exporter.stderr().contains(&format!("pid {} still uses", importer.pid)));
        assert_shared(&mut exporter, &mut importer, 0, 1);
        importer.tell("unmap 0");
        for name in ["exporter", "importer"] {
            cycle(rig, name);
        }
        exporter.tell("check 0 3");
    });
}

#[test]
fn another_tool_s_checkpoint_of_either_side_is_declined() {
    on_each_driver(|rig| {
        let [mut a, mut b] = pair(rig);
        share(&mut a, &mut b, 0, "allocate", 4096);
        [a.pid, b.pid]
            .into_iter()
            .for_each(|pid| assert_eq!(rig.outside(pid, "lock checkpoint unlock"), "0 2 0"));
        assert_shared(&mut a, &mut b, 0, 1);
    });
}

#[test]
fn an_importer_that_comes_back_first_waits_for_its_exporter() {
    on_each_driver(|rig| {
        let [mut a, mut b] = pair(rig);
        share(&mut a, &mut b, 0, "device", 2 * MIB);
        share(&mut b, &mut a, 1, "allocate", 4096);
        rig.cuwake("checkpoint pair").success();
        assert_eq!(rig.outside(b.pid, "restore unlock"), "0 0");
        wait_until("status says why", || rig.status(b.pid)["notes"].to_string().contains("restore that one"));
        // It can leave again from there.
        rig.cuwake("checkpoint pair").success();
        [b.pid, a.pid].iter().for_each(|pid| _ = rig.cuwake(&format!("restore {pid}")).success());
        (0..2).for_each(|block| assert_shared(&mut a, &mut b, block, 1));
    });
}

#[test]
fn an_exporter_s_death_is_a_refusal_before_a_checkpoint_and_an_error_after_one() {
    on_simulator(|rig| {
        for is_checkpointed in [false, true] {
            let [mut a, mut b] = pair(rig);
            share(&mut a, &mut b, 0, "device", 2 * MIB);
            share(&mut a, &mut b, 1, "device", 2 * MIB);
            b.tell("allocate 4096").tell("fill 2 7");
            is_checkpointed.then(|| rig.cuwake("checkpoint pair").success());
            a.signal(Signal::KILL);
            a.exit_code();
            if is_checkpointed {
                rig.cuwake("restore pair").exits(1, &["is running", "not whole", "exporter that died"]);
                b.tell("unmap 0");
                cycle(rig, "pair");
                assert_eq!(b.tell("check 2 7").ask("try-read 1"), "700");
            } else {
                rig.cuwake("checkpoint pair").exits(3, &[&format!("pid {}, which has exited", a.pid)]);
                rig.cuwake("checkpoint pair --force").exits(1, &["running, as before"]);
                b.tell("check 0 1").tell("unmap 0").tell("unmap 1");
                cycle(rig, "pair");
            }
        }
    });
}

#[test]
fn the_staged_engine_refuses_and_names_the_way_out() {
    on_each_driver(|rig| {
        let [mut a, mut b] = ["pair"; 2].map(|name| sharer(rig, name, "staged"));
        share(&mut a, &mut b, 0, "device", 2 * MIB);
        rig.cuwake("checkpoint pair").exits(3, &["imported VMM memory", "--engine direct"]);
        assert_shared(&mut a, &mut b, 0, 1);

        let mut direct = sharer(rig, "direct", "direct");
        assert_eq!(a.ask(&format!("open {}", direct.tell("allocate 4096").ask("handle 0"))), "1");
        assert!(a.stderr().contains("with `--engine direct` too"), "{}", a.stderr());
    });
}

#[test]
fn nccl_ranks_on_one_gpu_are_refused_where_preemption_cannot_be_given_back() {
    for (quirks, is_refused) in [("", false), ("hidden-channels", true)] {
        on_simulator(|rig| {
            let nccl = build("tests/programs/plugin.c", "libnccl.so.2", &["-shared", "-fPIC"]);
            let mut command = rig.set("CUWAKE_SIM_QUIRKS", quirks).preloaded(program("sharer"));
            command.env("LD_PRELOAD", format!("{}:{nccl}", *SHIM)).env("CUWAKE_NAME", "pair");
            command.env("CUWAKE_ENGINE", "direct");
            let (mut a, mut b) = (sharer(rig, "pair", "direct"), Subject::start(&mut command));
            b.tell("context 0");
            cycle(rig, "pair");
            share(&mut a, &mut b, 0, "device", 2 * MIB);
            if is_refused {
                rig.cuwake("checkpoint pair").exits(3, &["compute preemption", &b.pid.to_string()]);
            } else {
                cycle(rig, "pair");
            }
            assert_shared(&mut a, &mut b, 0, 1);
        });
    }
}

#[test]
fn libraries_are_told_that_there_is_no_multicast_and_an_object_is_refused() {
    on_simulator(|rig| {
        let mut staged = sharer(rig.set("CUWAKE_SIM_QUIRKS", "nvswitch"), "staged", "staged");
        let [mut a, mut b] = pair(rig);
        let answers =
            |it: &mut Subject| ["attribute 132", "attribute 128", "fabric"].map(|request| it.ask(request));
        assert_eq!([answers(&mut staged), answers(&mut a)], [["1", "1", "0"], ["0", "0", "800"]]);
        assert!(!rig.status(a.pid)["notes"].to_string().contains("multicast"));
        share(&mut a, &mut b, 0, "device", 2 * MIB);
        assert!(rig.cuwake("status pair").success().stdout.contains("has no multicast"));
        b.tell("multicast");
        rig.cuwake("checkpoint pair").exits(3, &["multicast memory", &b.pid.to_string()]);
    });
}
