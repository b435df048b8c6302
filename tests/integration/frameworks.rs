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
        assert_eq!(report["processes"][0]["notes"], serde_json::json!([]));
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
        for allocator in ["expandable_segments:True", "backend:cudaMallocAsync"] {
            assert!(direct_bytes(allocator).unwrap() + 128 * MIB <= by_default, "{allocator}");
        }
    });
}

#[test]
fn cupy_and_jax_compute_through_cycles() {
    on_real_gpu(|rig| {
        for module in ["cupy", "jax"] {
            let Some(mut command) = python(rig, module, module) else { continue };
            let direct_bytes =
                cycle_while_it_works(rig, command.env("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.05"));
            // JAX maps its memory itself.
            assert!(direct_bytes >= 96 * MIB || module == "jax", "{direct_bytes}");
        }
    });
}

#[test]
fn sending_a_large_tensor_to_another_process_names_the_setting_to_change() {
    on_real_gpu(|rig| {
        let Some(mut command) = python(rig, "torch", "share") else { return };
        finish(&mut command).exits(1, &["set CUWAKE_ENGINE=staged"]);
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
            assert_eq!(
                cycle_while_it_works(rig, rig.preloaded(program).env("CUWAKE_ENGINE", "direct")),
                1024 * MIB
            );
        }
    });
}
