//! The direct engine under real CUDA libraries. These need a GPU, and nvcc, PyTorch, CuPy and JAX on its host.

use std::process::Command;

use crate::rig::{MIB, Rig, finish, number, on_real_gpu, skip};
use crate::subject::Subject;

fn python(rig: &Rig, module: &str, task: &str) -> Option<Command> {
    let find = format!("import importlib.util, sys; sys.exit(not importlib.util.find_spec('{module}'))");
    if !rig.command("python3").args(["-c", &find]).status().is_ok_and(|status| status.success()) {
        skip(module);
        return None;
    }
    let mut command = rig.preloaded("python3");
    command.args(["tests/programs/frameworks.py", task]).env("CUWAKE_ENGINE", "direct");
    Some(command)
}

/// Returns the bytes that the direct engine moved.
fn cycle_while_it_works(rig: &Rig, command: &mut Command) -> u64 {
    let mut subject = Subject::start(command);
    assert_eq!(subject.next_line(), "ready");
    let mut direct_bytes = 0;
    for _ in 0..5 {
        let report = rig.cuwake(&format!("checkpoint --json {}", subject.pid)).json();
        let notes = report["processes"][0]["notes"].as_array().unwrap();
        assert!(notes.iter().all(|note| note.as_str().unwrap().contains("multicast")), "{notes:?}");
        direct_bytes = number(&report["processes"][0]["direct_bytes"]);
        let listed =
            finish(rig.command("nvidia-smi").args(["--query-compute-apps=pid", "--format=csv,noheader"]));
        assert!(listed.success().stdout.lines().all(|pid| pid != subject.pid.to_string()));
        rig.cuwake(&format!("restore {}", subject.pid)).success();
    }
    subject.tell("");
    subject.finish();
    direct_bytes
}

#[test]
fn pytorch_s_own_allocators_get_the_engine_that_suits_them() {
    on_real_gpu(|rig| {
        let direct_bytes = |allocator| {
            let mut command = python(rig, "torch", "torch")?;
            Some(cycle_while_it_works(rig, command.env("PYTORCH_CUDA_ALLOC_CONF", allocator)))
        };
        let Some(by_default) = direct_bytes("") else { return };
        // The libraries' own workspaces are the direct engine's either way.
        assert!(direct_bytes("backend:cudaMallocAsync").unwrap() + 128 * MIB <= by_default);
        assert!(direct_bytes("expandable_segments:True").unwrap() + 128 * MIB > by_default);
    });
}

#[test]
fn cupy_and_jax_compute_through_cycles() {
    on_real_gpu(|rig| {
        for module in ["cupy", "jax"] {
            let Some(mut command) = python(rig, module, module) else { continue };
            let direct_bytes =
                cycle_while_it_works(rig, command.env("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.05"));
            assert!(direct_bytes >= 96 * MIB, "{direct_bytes}");
        }
    });
}

#[test]
fn a_tensor_that_was_sent_to_another_process_is_still_one_tensor() {
    on_real_gpu(|rig| {
        for allocator in ["", "expandable_segments:True"] {
            let Some(mut command) = python(rig, "torch", "share") else { return };
            assert!(cycle_while_it_works(rig, command.env("PYTORCH_CUDA_ALLOC_CONF", allocator)) >= 64 * MIB);
        }
    });
}

#[test]
fn the_static_and_the_shared_runtime_both_reach_the_engine() {
    on_real_gpu(|rig| {
        for runtime in ["static", "shared"] {
            let program = rig.dir.path().join(runtime);
            let mut nvcc = rig.command("nvcc");
            let Ok(built) =
                nvcc.args(["tests/programs/runtime.cpp", "-cudart", runtime, "-o"]).arg(&program).status()
            else {
                return skip("nvcc");
            };
            assert!(built.success());
            assert!(
                cycle_while_it_works(rig, rig.preloaded(program).env("CUWAKE_ENGINE", "direct"))
                    >= 1024 * MIB
            );
        }
    });
}
