//! What makes Cargo build the embedded libraries again.

use std::process::Command;

use crate::rig::{finish, skip};

#[test]
fn the_build_script_watches_every_input_of_the_embedded_libraries() {
    if Command::new("rustc").arg("--version").output().is_err() {
        return skip("rustc");
    }
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let script = dir.path().join("build");
    finish(Command::new("rustc").args(["--edition=2024", "build.rs", "-o"]).arg(&script)).success();
    let printed = finish(Command::new(script).env_clear()).success().stdout;
    for input in ["shim", "sim", "src/abi", "src/os", "src/lib.rs", "Cargo.toml", "Cargo.lock"] {
        assert!(printed.contains(&format!("rerun-if-changed={input}\n")), "{input}");
    }
}
