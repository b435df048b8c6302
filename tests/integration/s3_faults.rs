//! A bucket that is down, refuses some calls or says nothing.

use std::time::{Duration, Instant};

use crate::bucket::{Bucket, Call, Fault};
use crate::parking::{listed, park};
use crate::rig::{CUWAKE, finish, on_simulator};

const OUTAGE: Duration = Duration::from_secs(10);

/// Fails every call for `OUTAGE`, from the first one that `begins` picks.
fn outage(fault: Fault, begins: fn(Call, &str) -> bool) -> impl FnMut(Call, &str) -> Option<Fault> {
    let mut start = None;
    move |call, key| {
        start = start.or_else(|| begins(call, key).then(Instant::now));
        start.filter(|start| start.elapsed() < OUTAGE).map(|_| fault)
    }
}

#[test]
fn each_kind_of_call_rides_out_ten_seconds_of_each_kind_of_outage() {
    let starts: [fn(Call, &str) -> bool; 4] = [
        |call, key| call == Call::Put && key.starts_with("chunks/"),
        |call, key| call == Call::Get && key.starts_with("manifests/"),
        |call, _| call == Call::List,
        |call, _| call == Call::Delete,
    ];
    let ride_out = |fault, begins| {
        on_simulator(|rig| {
            let (bucket, mut subject) = (Bucket::start(rig), rig.launch("model"));
            subject.tell("context 0").tell("random 4096");
            let since = Instant::now();
            bucket.fail(outage(fault, begins));
            for command in ["checkpoint model --to", "restore model"] {
                assert!(!rig.cuwake(command).success().stderr.contains("warning"), "{fault:?}");
            }
            subject.assert_intact();
            let is_met = since.elapsed() > OUTAGE || matches!(fault, Fault::CutShort);
            assert!(is_met && !bucket.keys().iter().any(|key| key.starts_with("leases/")), "{fault:?}");
        })
    };
    std::thread::scope(|scope| {
        for fault in [Fault::Answer(503, "SlowDown"), Fault::Reset, Fault::CutShort] {
            starts.iter().for_each(|begins| _ = scope.spawn(move || ride_out(fault, *begins)));
        }
    });
}

#[test]
fn a_request_that_gets_no_answer_is_given_up_and_made_again() {
    on_simulator(|rig| {
        let bucket = Bucket::start(rig);
        rig.set("AWS_TIMEOUT", "1s");
        let mut is_first = true;
        bucket.fail(move |call, _| {
            (call == Call::Delete && std::mem::take(&mut is_first)).then_some(Fault::Silence)
        });
        rig.cuwake("snapshot remove --keep 0").success();
        assert_eq!(bucket.keys(), [""; 0]);

        bucket.fail(|_, _| Some(Fault::Silence));
        rig.cuwake("snapshot list").exits(1, &["cannot read s3://models", "the server is up"]);
    });
}

#[test]
fn a_bucket_that_denies_deletes_takes_one_save_after_another() {
    on_simulator(|rig| {
        let (bucket, mut subject) = (Bucket::start(rig), rig.subject("model"));
        bucket.fail(|call, _| (call == Call::Delete).then_some(Fault::Answer(403, "AccessDenied")));
        for _ in 0..3 {
            park(rig);
            rig.cuwake("restore model").success();
            subject.assert_intact();
            rig.cuwake("snapshot remove --keep 0 parked-").exits(1, &["AccessDenied"]);
        }
        assert_eq!(listed(rig, "kind"), ["spare"; 3]);
        bucket.fail(|_, _| None);
        rig.cuwake("snapshot remove --keep 0 parked-").success();
        assert_eq!(bucket.keys(), [""; 0]);
    });
}

#[test]
fn a_manifest_that_is_listed_but_not_served_keeps_its_chunks() {
    on_simulator(|rig| {
        let (bucket, mut subject) = (Bucket::start(rig), rig.subject("model"));
        park(rig);
        for (code, complaint) in [("NoSuchKey", "is listed, but"), ("NoSuchBucket", "NoSuchBucket")] {
            bucket.fail(move |call, _| (call == Call::Get).then_some(Fault::Answer(404, code)));
            rig.cuwake("snapshot remove --keep 0").exits(1, &[complaint]);
        }
        bucket.fail(|_, _| None);
        rig.cuwake("restore model").success();
        subject.assert_intact();
    });
}

#[test]
fn a_profile_that_would_be_ignored_is_refused_by_name() {
    on_simulator(|rig| {
        let _bucket = Bucket::start(rig);
        rig.set("AWS_PROFILE", "team").cuwake("snapshot list").success();
        let mut command = rig.command(&*CUWAKE);
        command.args(["snapshot", "list"]).env_remove("AWS_REGION").env_remove("AWS_DEFAULT_REGION");
        finish(&mut command).exits(2, &["AWS_PROFILE is \"team\"", "set AWS_REGION"]);
    });
}
