//! Cleaners of temporary files, and other users of the host.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use cuwake::abi::page::{self, Field, Page};
use cuwake::os::runtime_dir::user_id;

use crate::rig::{MIB, Rig, SHIM, SIMULATOR, on_simulator, program, simulated_gpu, skip, wait_until};
use crate::subject::Subject;

const STRANGER: u32 = 65534;

fn sockets(rig: &Rig) -> Vec<PathBuf> {
    rig.files_left().into_iter().filter(|path| path.extension().is_some_and(|kind| kind == "sock")).collect()
}

#[test]
fn the_shim_makes_its_directory_and_socket_again_in_any_state() {
    on_simulator(|rig| {
        let mut subject = rig.subject("model");
        let park = format!("checkpoint model --to {}", rig.dir.path().join("store").display());
        for command in [&*park, "restore model"] {
            subject.while_stopped(|| fs::remove_dir_all(rig.runtime_dir()).unwrap());
            wait_until("the socket is back", || sockets(rig).len() == 1);
            rig.cuwake(command).success();
        }
        // Now the directory cannot be made again.
        rig.cuwake(&park).success();
        subject.while_stopped(|| {
            fs::remove_dir_all(rig.runtime_dir()).unwrap();
            fs::write(rig.runtime_dir(), "").unwrap();
        });
        rig.cuwake("restore model --force").success();
        subject.assert_intact();
        subject.finish();
    });
}

#[test]
fn status_lists_a_process_without_the_shim_while_it_is_checkpointed() {
    on_simulator(|rig| {
        let subject = rig.subject_without_shim();
        assert!(rig.statuses("").is_empty());
        rig.cuwake(&format!("checkpoint {}", subject.pid)).success();
        rig.wait_for_state(subject.pid, "checkpointed");
        fs::remove_dir_all(rig.runtime_dir()).unwrap();
        rig.wait_for_state(subject.pid, "checkpointed");
        rig.cuwake(&format!("restore {}", subject.pid)).success();
        assert!(rig.statuses("").is_empty());
    });
}

fn as_root(test: impl FnOnce(&Rig)) {
    on_simulator(|rig| if user_id() == 0 { test(rig) } else { skip("root") });
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
}

/// The test program under the shim, as another user. The checkout may lie where that user cannot read.
fn stranger(rig: &Rig, name: &str) -> Command {
    let dir = rig.dir.path();
    // By another process, since a fork in this one would keep the program open for writing, and so from running.
    let files = [SHIM.clone(), format!("{}/libcuda.so.1", *SIMULATOR), program("subject")];
    crate::rig::finish(Command::new("cp").args(files).arg(dir)).success();
    File::options().append(true).create(true).open(dir.join("ledger")).unwrap();
    set_mode(&dir.join("ledger"), 0o666);
    set_mode(dir, 0o777);
    let mut command = rig.command(dir.join("subject"));
    command.uid(STRANGER).env("LD_LIBRARY_PATH", dir).env("LD_PRELOAD", dir.join("libcuwake.so"));
    command.env("CUWAKE_NAME", name);
    command
}

#[test]
fn each_user_has_names_of_their_own_and_root_s_status_shows_everyone_s() {
    as_root(|rig| {
        fs::create_dir(rig.runtime_dir()).unwrap();
        set_mode(&rig.runtime_dir(), 0o1777);
        let mut beside = Subject::start(&mut stranger(rig, "model"));
        beside.tell("init");
        // With none of its own, root may mean the one that shares its directory.
        assert_eq!(rig.status("model")["uid"], STRANGER);

        let mut own = rig.subject("model");
        assert_eq!(rig.cuwake("checkpoint model --json").json()["processes"].as_array().unwrap().len(), 1);
        assert_eq!([rig.state(&own), rig.state(&beside)], ["checkpointed", "running"]);
        rig.cuwake("restore model").success();
        own.assert_intact();

        let mut command = rig.command(rig.dir.path().join("subject"));
        command
            .uid(STRANGER)
            .env("LD_LIBRARY_PATH", rig.dir.path())
            .env("LD_PRELOAD", rig.dir.path().join("libcuwake.so"));
        let mut elsewhere = Subject::start(command.env("CUWAKE_RUNTIME_DIR", rig.dir.path().join("theirs")));
        elsewhere.tell("init");
        let all = rig.cuwake("status --json").json();
        for pid in [own.pid, beside.pid, elsewhere.pid] {
            assert!(all["processes"].as_array().unwrap().iter().any(|status| status["pid"] == pid), "{all}");
        }
    });
}

#[test]
fn what_another_user_plants_in_a_shared_directory_is_not_followed_or_believed() {
    as_root(|rig| {
        let (mut subject, mut neighbour) = (rig.subject_without_shim(), rig.subject_without_shim());
        let [checkpoint, restore] = ["checkpoint", "restore"].map(|verb| format!("{verb} {}", subject.pid));
        let private = rig.dir.path().join("private");
        fs::write(&private, "this must stay").unwrap();
        let lock = rig.runtime_dir().join(format!("{}.lock", simulated_gpu(0)));
        let link = |path: &Path| symlink(&private, path).unwrap();
        let fifo = |path: &Path| rustix::fs::mkfifoat(rustix::fs::CWD, path, 0o666.into()).unwrap();
        let hard_link = |path: &Path| fs::hard_link(&private, path).unwrap();
        for plant in [&link as &dyn Fn(&Path), &fifo, &hard_link] {
            rig.cuwake(&checkpoint).success();
            let [record] = rig.files_left().try_into().unwrap();
            fs::remove_file(&record).unwrap();
            for path in
                [&record, &lock, &rig.runtime_dir().join("1-0.sock"), &rig.runtime_dir().join("started-0")]
            {
                plant(path);
            }
            rig.cuwake(&restore).success();
            assert_eq!(fs::read_to_string(&private).unwrap(), "this must stay");
            fs::remove_dir_all(rig.runtime_dir()).unwrap();
        }

        // A record that is right in all but its size and its owner.
        rig.cuwake(&checkpoint).success();
        let [record] = rig.files_left().try_into().unwrap();
        let mut forged: serde_json::Value = serde_json::from_slice(&fs::read(&record).unwrap()).unwrap();
        (forged["gpus"][0]["bytes"], forged["gpus"][0]["free"]) = ((50 * MIB).into(), 0.into());
        fs::write(&record, forged.to_string()).unwrap();
        lchown(&record, Some(STRANGER), None).unwrap();
        neighbour.tell(&format!("leave {}", 52 * MIB));
        rig.cuwake(&restore).exits(3, &["short"]);
        neighbour.finish();
        rig.cuwake(&restore).success();
        subject.assert_intact();
    });
}

#[test]
fn a_status_page_that_could_shrink_is_never_mapped() {
    let page = Page::blank();
    page.set(Field::Magic, page::MAGIC);
    let flags = rustix::fs::MemfdFlags::CLOEXEC | rustix::fs::MemfdFlags::ALLOW_SEALING;
    let mut file = File::from(rustix::fs::memfd_create("page", flags).unwrap());
    file.write_all(&page.to_bytes()).unwrap();
    assert!(page::MappedPage::map(&file).is_err());
    rustix::fs::fcntl_add_seals(&file, rustix::fs::SealFlags::SHRINK).unwrap();
    assert_eq!(page::MappedPage::map(&file).unwrap().get(Field::Magic), page::MAGIC);
}

#[test]
fn a_socket_that_answers_a_byte_at_a_time_holds_no_command_up() {
    on_simulator(|rig| {
        let mut subject = rig.subject("model");
        let listener = std::os::unix::net::UnixListener::bind(rig.runtime_dir().join("1-0.sock")).unwrap();
        std::thread::spawn(move || {
            let mut stream = listener.accept().unwrap().0;
            let _ = stream.write_all(b"CUWK\x01\0\x81\0\0\x10\0\0");
            while stream.write_all(&[0]).is_ok() {
                std::thread::sleep(std::time::Duration::from_millis(50));
            }
        });
        rig.cycle(&mut subject);
    });
}
