//! The Python API, and the recipes in `docs/recipes.md`.

use std::{env, fs};

use rustix::process::{Pid, Signal, kill_process_group};

use crate::idle::sleeps;
use crate::port::free_port;
use crate::rig::{CUWAKE, Rig, finish, on_simulator, program, skip, wait_until};
use crate::subject::Subject;

/// With these directories and the command's first on `PATH`.
fn put_on_path(rig: &Rig, dirs: &[&str]) {
    let (own, rest) = (CUWAKE.parent().unwrap().to_str().unwrap(), env::var("PATH").unwrap());
    rig.set("PATH", [&[own], dirs, &[&rest]].concat().join(":"));
}

#[test]
fn a_trainer_drives_itself_and_the_server_that_it_spawned_from_python() {
    on_simulator(|rig| {
        put_on_path(rig.set("PYTHONPATH", "python").set("CUWAKE_SIM_MEMORY", "56MiB"), &[]);
        let port = free_port();
        let launch = format!(
            "run --engine direct python3 -B tests/programs/api.py {port} {} policy {port} 16",
            program("model")
        );
        let said = finish(rig.command(&*CUWAKE).args(launch.split(' '))).success().stdout;
        assert_eq!(
            (said.matches("policy-0;policy-1; True\n").count(), said.ends_with("done True\n")),
            (2, true),
            "{said}"
        );
    });
}

#[test]
fn a_jupyter_kernel_leaves_between_cells() {
    on_simulator(|rig| {
        let Ok(venv) = env::var("TEST_VENV") else { return skip("TEST_VENV, with ipykernel") };
        let dir = rig.dir.path().join("kernels/cuwake");
        fs::create_dir_all(&dir).unwrap();
        fs::write(dir.join("kernel.json"), include_str!("../../examples/kernel.json").replace("2m", "200ms"))
            .unwrap();
        put_on_path(
            rig.set("JUPYTER_PATH", rig.dir.path()).set("HOME", rig.dir.path()),
            &[&format!("{venv}/bin")],
        );
        let mut notebook = Subject::start(rig.command("python3").arg("tests/programs/notebook.py"));
        let pid = notebook.ask(
            "import ctypes as c, os; d, x, at = c.CDLL('libcuda.so.1'), c.c_void_p(), c.c_uint64(); d.cuInit(0); \
             d.cuDevicePrimaryCtxRetain(c.byref(x), 0); d.cuCtxSetCurrent(x); d.cuMemAlloc_v2(c.byref(at), 8); \
             d.cuMemcpyHtoD_v2(at, b'answer', 6); print(os.getpid())",
        );
        wait_until("it has left", || sleeps(rig, &pid));
        assert_eq!(notebook.ask("print(6 * 7)"), "42");
        assert!(sleeps(rig, &pid));
        assert_eq!(
            notebook.ask("b = c.create_string_buffer(6); d.cuMemcpyDtoH_v2(b, at, 6); print(b.raw)"),
            "b'answer'"
        );
        notebook.finish();
    });
}

#[test]
fn a_slurm_job_frees_its_gpu_while_it_is_suspended() {
    on_simulator(|rig| {
        put_on_path(rig.set("CUWAKE_NAME", "job"), &[]);
        let mut command = rig.command("examples/slurm-job.sh");
        let mut job = Subject::start(std::os::unix::process::CommandExt::process_group(
            command.arg(program("subject")),
            0,
        ))
        .loaded();
        let signal_all = |signal| kill_process_group(Pid::from_raw(job.pid as i32).unwrap(), signal).unwrap();
        signal_all(Signal::TSTP);
        wait_until("it has left", || rig.status("job")["state"] == "checkpointed");
        [Signal::STOP, Signal::CONT].into_iter().for_each(signal_all);
        job.assert_intact();
        job.finish();
    });
}

#[test]
fn the_systemd_unit_s_command_leaves_when_idle() {
    on_simulator(|rig| {
        let unit = include_str!("../../examples/llama.service");
        let line =
            unit.lines().find_map(|line| line.strip_prefix("ExecStart=/usr/local/bin/cuwake ")).unwrap();
        let line = line.replace("5m", "200ms").replace("vllm serve MODEL", &program("subject"));
        let mut service = Subject::start(rig.command(&*CUWAKE).args(line.split(' '))).loaded();
        wait_until("it has left", || sleeps(rig, "llama"));
        service.assert_intact();
    });
}
