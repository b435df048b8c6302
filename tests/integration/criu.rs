//! Real CRIU with its own CUDA plugin, through a link named `cuda-checkpoint`.

use std::path::PathBuf;
use std::{env, fs};

use rustix::process::{Pid, Signal};

use crate::control_socket::connect;
use crate::cycles::count_at;
use crate::rig::{CUWAKE, Running, counter_example, finish, on_each_driver, skip, wait_until};

#[test]
fn criu_dumps_and_restores_a_server_while_a_client_idles_on_our_socket() {
    let Some(criu) = env::var_os("TEST_CRIU_DIR").map(PathBuf::from) else {
        return skip("root and TEST_CRIU_DIR, from scripts/build-criu.sh");
    };
    let counter = counter_example();
    on_each_driver(|rig| {
        rig.set("PATH", format!("{}:{}", rig.link_dir().display(), env::var("PATH").unwrap()));
        let criu = |command: &[&str]| {
            let mut run = rig.command(criu.join("criu"));
            run.args(command)
                .arg("--images-dir")
                .arg(rig.dir.path())
                .arg("--libdir")
                .arg(criu.join("plugins"));
            // The plugin's own switch for running without a GPU.
            run.args(["--network-lock", "skip", "-v2"]).envs(rig.simulated.then_some(("CRIU_FAULT", "138")));
            run
        };
        let log = rig.dir.path().join("counter.log");
        let script = "exec setsid \"$0\" run --name counter --pool 32MiB \"$1\" 0 >\"$2\" 2>&1";
        let server =
            Running::start(rig.command("sh").args(["-c", script]).arg(&*CUWAKE).arg(&counter).arg(&log));
        let said = || fs::read_to_string(&log).unwrap_or_default();
        wait_until("it listens", || {
            said().ends_with('\n') && rig.status("counter")["pool"]["pending_bytes"] == 0
        });
        let address = said().trim().replace("listening on ", "");
        assert_eq!(count_at(&address)(), "101\n");
        let pid = rig.status("counter")["pid"].to_string();

        let _idle = connect(rig);
        finish(&mut criu(&["dump", "--tree", &pid])).success();
        assert_eq!(server.finish().code, None);
        assert!(rig.statuses("").is_empty());
        finish(&mut criu(&["restore", "--restore-detached"])).success();
        let _restored = Restored(Pid::from_raw(pid.parse().unwrap()).unwrap(), rig);
        assert_eq!(count_at(&address)(), "102\n");
        assert_eq!(rig.status("counter")["last_cycle"]["number"], 1);

        // The copy workers, the pool and the socket have come back too.
        assert_eq!(rig.cuwake("checkpoint counter --json").json()["processes"][0]["path"], "staged");
        rig.cuwake("restore counter").success();
        assert_eq!(count_at(&address)(), "103\n");
        assert!(rig.status("counter")["last_cycle"]["restore_seconds"].is_number());
    });
}

struct Restored<'a>(Pid, &'a crate::rig::Rig);

/// Killing a restored process that holds the GPU is reported to freeze some hosts.
impl Drop for Restored<'_> {
    fn drop(&mut self) {
        if self.1.cuwake(&format!("checkpoint {}", self.0)).code == Some(0) || self.1.simulated {
            let _ = rustix::process::kill_process(self.0, Signal::KILL);
        }
    }
}
