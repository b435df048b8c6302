//! Many clients, while everything goes wrong.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use super::*;

const MODELS: [&str; 3] = ["a", "b", "c"];
const CLIENTS: usize = 200;

/// Odd while the test kills serve or a model, so that a client can tell whether a cut connection had a cause.
#[derive(Default)]
struct Upheavals {
    of_serve: AtomicUsize,
    of_models: [AtomicUsize; 3],
}

fn during(count: &AtomicUsize, upheaval: impl FnOnce()) {
    count.fetch_add(1, SeqCst);
    upheaval();
    count.fetch_add(1, SeqCst);
}

/// Only the death of serve may cost a client its answer, or that of the model once the answer has begun. The client
/// then sees a cut connection, and asks again as OpenAI's clients do.
fn request(site: &Site, upheavals: &Upheavals, model: usize, streams: bool) {
    let (name, counts) = (MODELS[model], [&upheavals.of_serve, &upheavals.of_models[model]]);
    loop {
        let before = counts.map(|count| count.load(SeqCst));
        let was_hit = |which: usize| before[which] % 2 == 1 || counts[which].load(SeqCst) != before[which];
        match site
            .post(name, &format!(r#","max_tokens":4,"pause_ms":2,"stream":{streams}"#))
            .and_then(Answer::on)
        {
            Err(error) => assert!(was_hit(0), "no answer from {name}: {error}"),
            Ok(answer) => match answer.text() {
                Ok(text) => return assert_eq!(text_of(&text), expected(name, 4)),
                Err(error) => assert!(was_hit(0) || was_hit(1), "half an answer from {name}: {error}"),
            },
        }
        thread::sleep(Duration::from_millis(50));
    }
}

#[test]
fn two_hundred_clients_lose_no_request_to_kills_refused_wakes_and_restarts() {
    on_site(1, "min_stay = 100ms\nhost_memory = 60M", |mut site| {
        crate::parking::store(site.rig);
        MODELS.iter().for_each(|name| _ = site.model(name, ""));
        let (site, mut serve) = (&site, Some(site.serve()));
        let (upheavals, is_over) = (&Upheavals::default(), &AtomicBool::new(false));
        let answers = &[(); CLIENTS].map(|()| AtomicUsize::new(0));
        thread::scope(|scope| {
            let client = |(number, answered): (usize, &'_ AtomicUsize)| {
                while !is_over.load(SeqCst) {
                    let turn = number + answered.load(SeqCst) * (number % 5);
                    request(site, upheavals, turn % 3, number % 2 == 0);
                    answered.fetch_add(1, SeqCst);
                    thread::sleep(Duration::from_millis(20));
                }
            };
            let clients: Vec<_> =
                answers.iter().enumerate().map(|each| scope.spawn(move || client(each))).collect();
            let everyone_is_served = || {
                let before = answers.each_ref().map(|answered| answered.load(SeqCst));
                wait_until("each client has two more answers", || {
                    assert!(!clients.iter().any(|client| client.is_finished()), "a client failed");
                    answers.iter().zip(before).all(|(answered, before)| answered.load(SeqCst) >= before + 2)
                });
            };
            let wreak_havoc = std::panic::AssertUnwindSafe(|| {
                for (model, name) in MODELS.into_iter().enumerate() {
                    during(&upheavals.of_models[model], || {
                        let pid = site.pid(name);
                        wait_until("it is busy", || site.health(name)["in_flight"] != 0);
                        kill(pid);
                        wait_until("it has been ended", || site.health(name)["pid"] != pid);
                    });
                    everyone_is_served();

                    let refusal = site.rig.fault_in(
                        site.pid(name),
                        "restore",
                        ["once 999", "error 999", "lose 2"][model],
                    );
                    wait_until("a wake has failed", || site.jobs(name, "waking", "failed") > 0.0);
                    everyone_is_served();
                    drop(refusal);

                    during(&upheavals.of_serve, || {
                        drop(serve.take());
                        serve = Some(site.launch());
                    });
                    everyone_is_served();
                }
            });
            let outcome = std::panic::catch_unwind(wreak_havoc);
            is_over.store(true, SeqCst);
            outcome.unwrap_or_else(|_| panic!("{}", serve.as_ref().map_or(String::new(), Running::stderr)));
        });
        // Each was started once, and again for its kill. Two were lost in a wake, and serve's deaths cost none.
        assert_eq!(MODELS.map(|name| site.count(&format!("{name} started"))), [2, 3, 3]);
    });
}
