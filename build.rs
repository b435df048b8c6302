//! Builds the shim and the simulated driver as shared libraries, for the command to embed.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() {
    for path in ["shim", "sim", "src/abi", "src/os", "src/lib.rs", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={path}");
    }
    if env::var_os("CARGO_FEATURE_CLI").is_none() {
        return;
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    // Bound at load, since a lazy look-up inside a hook would take the loader's lock.
    // That lock is also taken by __cxa_thread_atexit_impl, which each new thread calls, and a thread of the program
    // may wait for a restore with it. Renamed, the function is missing, and std uses pthread keys instead.
    embed(
        &out,
        "shim",
        "-Wl,-soname,libcuwake.so,-z,now,-z,nodelete,-Bsymbolic,--wrap=__cxa_thread_atexit_impl",
    );
    // -Bsymbolic as in the real driver, whose own entry points cannot be interposed.
    embed(&out, "sim", "-Wl,-soname,libcuda.so.1,-z,nodelete,-Bsymbolic");
}

fn embed(out: &Path, feature: &str, link_args: &str) {
    let target = env::var("TARGET").expect("cargo sets TARGET");
    let nested = out.join("nested");
    let mut cargo = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"));
    cargo
        .args(["rustc", "--lib", "--crate-type", "cdylib", "--profile", "embedded"])
        .args(["--no-default-features", "--features", feature, "--target", &target])
        .arg("--target-dir")
        .arg(&nested)
        .args(["--", "-C", &format!("link-arg={link_args}")])
        .env("CARGO_BUILD_BUILD_DIR", &nested)
        .env_remove("RUSTC_WORKSPACE_WRAPPER");
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("CARGO_FEATURE_")) {
        cargo.env_remove(name);
    }
    let status = cargo.status().expect("cargo starts");
    assert!(status.success(), "building the {feature} library failed");

    let library =
        fs::read(nested.join(&target).join("embedded/libcuwake.so")).expect("the library was built");
    let mut digest = DefaultHasher::new();
    digest.write(&library);
    fs::write(out.join(format!("{feature}.so")), library).expect("OUT_DIR is writable");
    println!("cargo::rustc-env=CUWAKE_{}_DIGEST={:016x}", feature.to_uppercase(), digest.finish());
}
