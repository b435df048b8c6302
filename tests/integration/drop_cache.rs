//! `--drop-cache`, through the vLLM plugin and a stand-in for its engine.

use crate::rig::{MIB, number, on_simulator};
use crate::subject::Subject;

#[test]
fn only_an_idle_engine_s_cache_becomes_zeros() {
    on_simulator(|rig| {
        let mut python = rig.set("CUWAKE_ENGINE", "direct").preloaded("python3");
        python
            .args(["-B", "tests/programs/engine.py"])
            .env("PYTHONPATH", "python")
            .env("CUWAKE_NAME", "model");
        let mut engine = Subject::start(&mut python);
        let zeros = |flags: &str| {
            let report = rig.cuwake(&format!("checkpoint model --keep-context --json {flags}")).json();
            // It is off the GPU already.
            rig.cuwake("checkpoint model --keep-context --drop-cache").success();
            rig.cuwake("restore model").success();
            number(&report["processes"][0]["zero_bytes"])
        };
        engine.tell("sleeping");
        assert_eq!(zeros(""), 0);
        assert_eq!(zeros("--drop-cache"), 0);
        engine.tell("sleeping").tell("busy");
        rig.cuwake("checkpoint model --drop-cache").exits(3, &["is using its cache"]);
        engine.tell("busy").tell("resets").tell("broken");
        rig.cuwake("checkpoint model --drop-cache").exits(1, &["could not drop its cache"]);
        engine.tell("broken");
        assert_eq!(zeros("--drop-cache"), 16 * MIB);
        assert_eq!(engine.ask("resets"), "2");
    });
}

#[test]
fn a_program_without_a_plugin_is_refused_with_the_way_to_get_one() {
    on_simulator(|rig| {
        let (subject, _other) = (rig.direct_subject("model"), rig.subject("other"));
        for command in ["checkpoint model", "swap model other"] {
            rig.cuwake(&format!("{command} --drop-cache")).exits(3, &["install cuwake's wheel"]);
        }
        assert_eq!(rig.state(&subject), "running");
    });
}
