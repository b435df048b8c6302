//! Runs the commands of `docs/serve-walkthrough.md`, and compares their output with what the page shows.

use super::*;
use crate::rig::{finish, skip};

/// The page's figures that depend on the host, besides times: two pids, `IN RAM` and `HUGE`.
const VARYING: [&str; 5] = ["4101", "4102", "102", "90", "100"];
const SEPARATOR: &str = "-- end of step --";

/// Each `sh` block, with the `text` block after it. A step with no `text` block must print nothing.
fn steps(page: &str) -> Vec<(&str, &str)> {
    let mut steps = Vec::new();
    for block in page.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", commands) => steps.push((commands, "")),
            ("text", output) => steps.last_mut().unwrap().1 = output,
            (language, _) => panic!("a {language:?} block would go untested"),
        }
    }
    steps
}

/// Splits text into numbers and the words between them, and after each comma. Spacing is dropped, since columns vary in width.
fn tokens(text: &str) -> Vec<&[u8]> {
    let is_numeric = |byte: &u8| byte.is_ascii_digit() || *byte == b'.';
    let is_same_token = move |a: &u8, b: &u8| is_numeric(a) == is_numeric(b) && *a != b',';
    text.split_whitespace().flat_map(|word| word.as_bytes().chunk_by(is_same_token)).collect()
}

fn matches(shown: &str, printed: &str) -> bool {
    let (shown, printed) = (tokens(shown), tokens(printed));
    let varies = |at: usize| {
        shown.get(at + 1).is_some_and(|unit| matches!(*unit, b"s" | b"s,"))
            || VARYING.iter().any(|figure| figure.as_bytes() == shown[at])
    };
    let agrees = |at: usize| shown[at] == printed[at] || (varies(at) && printed[at][0].is_ascii_digit());
    shown.len() == printed.len() && (0..shown.len()).all(agrees)
}

#[test]
fn only_spacing_and_the_figures_that_vary_may_differ_from_the_page() {
    let shown = "red 4101 parked 148 MiB, 0.49 s";
    assert!(matches(shown, "red   77 parked 148 MiB, 12.00 s\n"));
    for printed in
        ["red 77 awake 148 MiB, 0.49 s", "red 77 parked 20 MiB, 0.49 s", "red - parked 148 MiB, 0.49 s", ""]
    {
        assert!(!matches(shown, printed), "{printed}");
    }
}

#[test]
fn each_step_prints_what_the_page_shows() {
    if Command::new("curl").arg("--version").output().is_err() {
        return skip("curl");
    }
    on_site(1, "", |site| {
        let page = fs::read_to_string("docs/serve-walkthrough.md").unwrap();
        let page = page.replace("8000", &site.address.port().to_string());
        let steps = steps(&page);
        assert!(steps.iter().filter(|(_, shown)| !shown.is_empty()).count() >= 6);
        let script: String =
            steps.iter().map(|(commands, _)| format!("{commands}echo '{SEPARATOR}'\n")).collect();

        fs::create_dir(site.path("bin")).unwrap();
        std::os::unix::fs::symlink(&*CUWAKE, site.path("bin/cuwake")).unwrap();
        let path = format!("{}:{}", site.path("bin").display(), std::env::var("PATH").unwrap());
        let mut shell = site.rig.command("bash");
        shell.args(["-euc", &script]).env("PATH", path).env("TMPDIR", site.rig.dir.path());
        shell.env("HOME", site.rig.dir.path()).env("no_proxy", "*");
        // The page must set up the simulated driver by itself.
        for variable in ["LD_LIBRARY_PATH", "CUWAKE_SIM_DIR", "CUWAKE_SIM_MEMORY", "CUWAKE_SIM_CONTEXT"] {
            shell.env_remove(variable);
        }
        let finished = finish(&mut shell).success();

        assert_eq!(finished.stderr, "");
        assert_eq!(finished.stdout.matches(SEPARATOR).count(), steps.len());
        for ((commands, shown), printed) in steps.iter().zip(finished.stdout.split(SEPARATOR)) {
            assert!(matches(shown, printed), "{commands}\nprinted:\n{printed}\nbut the page shows:\n{shown}");
        }
        assert_eq!(site.rig.processes(), [0; 0], "the last step leaves no process");
    });
}
