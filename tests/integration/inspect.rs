//! `cuwake inspect`.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::cycles::count_at;
use crate::rig::{MIB, counter_example, number, on_each_driver, on_simulator};
use crate::subject::Subject;

#[test]
fn the_counter_can_be_found_in_its_image_and_changed_there() {
    let counter = counter_example();
    on_each_driver(|rig| {
        let server = Subject::start(rig.preloaded(&counter).args(["0", "305419895"]));
        let address = server.next_line().replace("listening on ", "");
        let count = || count_at(&address)();
        assert_eq!(count(), "305419896\n");
        rig.cuwake(&format!("inspect {}", server.pid)).exits(3, &["`cuwake checkpoint` first"]);
        rig.cuwake(&format!("checkpoint {}", server.pid)).success();
        let image =
            rig.cuwake(&format!("inspect {} --find 7856341200000000 --json", server.pid)).json()["images"][0]
                .clone();
        // Any other match could be the driver's own, which must not be touched.
        assert_eq!(image["match_count"], 1);
        let memory = File::options().write(true).open(format!("/proc/{}/mem", server.pid)).unwrap();
        memory
            .write_all_at(&41u32.to_le_bytes(), number(&image["address"]) + number(&image["matches"][0]))
            .unwrap();
        rig.cuwake(&format!("restore {}", server.pid)).success();
        assert_eq!(count(), "42\n");
    });
}

#[test]
fn it_tells_zero_repeated_and_dense_pages_apart_and_finds_bytes_across_them() {
    on_simulator(|rig| {
        let mut subject = rig.direct_subject("model");
        subject.tell("twin");
        rig.cuwake("checkpoint model").success();
        let images = rig.cuwake("inspect model --json").json()["images"].clone();
        let (staged, direct) = (&images[0], &images[1]);
        assert_eq!((&staged["engine"], &direct["engine"]), (&"staged".into(), &"direct".into()));
        assert_eq!(["repeated_bytes", "dense_bytes"].map(|kind| number(&direct[kind]) / MIB), [16, 58]);
        assert_eq!(number(&direct["stored_bytes"]) / MIB, 56);
        assert!(
            staged["map"].as_str().unwrap().starts_with("..#") && number(&staged["zero_bytes"]) >= 4 * MIB
        );

        let (offset, mut bytes) = (6 * MIB - 5, [0; 12]);
        File::open(format!("/proc/{}/mem", subject.pid))
            .unwrap()
            .read_exact_at(&mut bytes, number(&staged["address"]) + offset)
            .unwrap();
        let hex = bytes.map(|byte| format!("{byte:02X}")).join(":");
        assert_eq!(
            rig.cuwake(&format!("inspect model --json --find {hex}")).json()["images"][0]["matches"],
            serde_json::json!([offset])
        );
        let text = rig.cuwake("inspect model --find 000000").success().stdout;
        assert!(
            text.contains("found at offset 0x0,")
                && text.contains(" more")
                && text.contains("each mark is 2 MiB")
        );
        for bad in ["0x65", "123", "zz"] {
            rig.cuwake(&format!("inspect model --find {bad}")).exits(2, &["hexadecimal"]);
        }
        rig.cuwake("restore model").success();
        subject.assert_intact();
    });
}
