//! `cuwake serve`, in front of `tests/programs/model.c` on the simulated driver.

mod access;
mod chaos;
mod clients;
mod failures;
mod isolation;
mod operating;
mod page;
mod parking;
mod routes;
mod servers;
mod walkthrough;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::{fs, io};

use rustix::process::{Pid, Signal};
use serde_json::Value;

use crate::http::{self, Answer};
use crate::metrics::Scrape;
use crate::port::free_port;
use crate::rig::{CUWAKE, Rig, Running, number, on_simulator, program, wait_until};

fn kill(pid: u32) {
    let _ = rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL);
}

/// A config file, and a client of the serve that reads it.
struct Site<'a> {
    rig: &'a Rig,
    address: SocketAddr,
    text: String,
}

/// On a GPU that holds `room` models at once.
fn on_site(room: u64, keys: &str, test: impl FnOnce(Site)) {
    on_simulator(|rig| {
        // A model takes 33 MiB with its context, and a restore asks for up to 64 MiB to spare.
        rig.set("CUWAKE_SIM_MEMORY", format!("{}MiB", if room == 1 { 48 } else { 33 * room + 80 }));
        let address = ([127, 0, 0, 1], free_port()).into();
        test(Site { rig, address, text: format!("listen = {address}\n{keys}\n") });
    });
}

impl Site<'_> {
    fn command() -> String {
        format!("{} {{name}} {{port}} 16", program("model"))
    }

    fn model(&mut self, name: &str, keys: &str) -> &mut Self {
        self.custom_model(name, &format!("command = '{}'\n{keys}", Self::command()))
    }

    fn custom_model(&mut self, name: &str, keys: &str) -> &mut Self {
        let port = if keys.contains("port =") { String::new() } else { format!("port = {}", free_port()) };
        self.text += &format!("[[model]]\nname = '{name}'\nlog = {:?}\n{port}\n{keys}\n", self.path("log"));
        self
    }

    fn path(&self, name: &str) -> PathBuf {
        self.rig.dir.path().join(name)
    }

    fn launch(&self) -> Running {
        self.launch_with(&mut self.rig.command(&*CUWAKE))
    }

    fn launch_with(&self, cuwake: &mut Command) -> Running {
        fs::write(self.path("models.toml"), &self.text).unwrap();
        let mut serve = Running::start(cuwake.arg("serve").arg(self.path("models.toml")));
        serve.address();
        serve
    }

    fn serve(&self) -> Running {
        let serve = self.launch();
        wait_until("it is ready", || http::get(self.address, "/ready").0 == 200);
        serve
    }

    /// How often the models have printed this line.
    fn count(&self, line: &str) -> usize {
        fs::read_to_string(self.path("log")).unwrap_or_default().lines().filter(|each| *each == line).count()
    }

    fn health(&self, name: &str) -> Value {
        let health: Value = serde_json::from_str(&http::get(self.address, "/health").1).unwrap();
        health["models"].as_array().unwrap().iter().find(|model| model["name"] == name).unwrap().clone()
    }

    fn states<const N: usize>(&self, names: [&str; N]) -> [Value; N] {
        names.map(|name| self.health(name)["state"].clone())
    }

    /// The status and the body.
    #[track_caller]
    fn call(&self, line: &str, headers: &str, body: &str) -> (u16, String) {
        let answer = http::send(self.address, line, headers, body.as_bytes()).and_then(Answer::on).unwrap();
        (answer.status, answer.text().unwrap())
    }

    #[track_caller]
    fn operate(&self, path: &str) -> Value {
        let (status, text) = self.call(&format!("POST /cuwake/{path}"), "", "");
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    fn pid(&self, name: &str) -> u32 {
        number(&self.health(name)["pid"]) as u32
    }

    #[track_caller]
    fn wait_for(&self, name: &str, field: &str, value: impl Into<Value>) {
        let value = value.into();
        wait_until(&format!("{field} of {name} is {value}"), || self.health(name)[field] == value);
    }

    fn scrape(&self) -> Scrape {
        Scrape(http::get(self.address, "/metrics").1)
    }

    fn jobs(&self, name: &str, kind: &str, outcome: &str) -> f64 {
        let labels = [format!("model=\"{name}\""), format!("\"{kind}\""), format!("\"{outcome}\"")];
        self.scrape().find("serve_jobs_total", &labels.each_ref().map(String::as_str)).unwrap_or(0.0)
    }

    /// Returns at once, with the connection.
    fn post(&self, name: &str, fields: &str) -> io::Result<std::net::TcpStream> {
        http::send(
            self.address,
            "POST /v1/completions",
            "",
            format!(r#"{{"model":"{name}"{fields}}}"#).as_bytes(),
        )
    }

    #[track_caller]
    fn ask(&self, name: &str) {
        assert_completes(self.post(name, r#","max_tokens":3"#).unwrap(), name, 3);
    }

    /// For a site whose `max_wait` is so short that a busy host may miss it.
    #[track_caller]
    fn ask_until_served(&self, name: &str) {
        wait_until("it is served", || {
            let answer = self.post(name, "").and_then(Answer::on).unwrap();
            let is_served = answer.status != 503;
            if is_served {
                assert_eq!(text_of(&answer.text().unwrap()), expected(name, 1));
            }
            is_served
        });
    }

    /// Runs `test` with a `max_wait` that soon passes.
    fn impatiently(&self, test: impl FnOnce()) {
        let reload = |keys: &str| {
            fs::write(self.path("models.toml"), format!("{keys}\n{}", self.text)).unwrap();
            self.operate("reload");
        };
        reload("max_wait = 300ms");
        test();
        reload("");
    }

    /// Asks until the 503 has this cause, which serve may take a moment to find.
    #[track_caller]
    fn wait_for_refusal(&self, name: &str, why: &str) {
        wait_until(why, || {
            let answer = self.post(name, "").and_then(Answer::on).unwrap();
            answer.status == 503 && answer.text().unwrap().contains(why)
        });
    }

    /// A request that its model has, and answers only after `release`.
    fn held(&self, name: &str) -> std::net::TcpStream {
        let asked = || self.count(&format!("{name} asked"));
        let (before, connection) = (asked(), self.post(name, r#","prompt":"held""#).unwrap());
        wait_until("the model has it", || asked() > before);
        connection
    }

    fn release(&self) {
        fs::write(self.path("go"), "").unwrap();
    }

    /// A stream that has begun, and goes on until it is dropped.
    #[track_caller]
    fn stream(&self, name: &str) -> Answer {
        let fields = r#","stream":true,"max_tokens":100000,"pause_ms":5"#;
        let mut answer = self.post(name, fields).and_then(Answer::on).unwrap();
        assert!(answer.chunk().unwrap().unwrap().contains(&format!("{name}-0;")));
        answer
    }
}

/// The models outlive a serve that is killed. They are the processes that have this rig's variables.
impl Drop for Site<'_> {
    fn drop(&mut self) {
        self.rig.processes().into_iter().for_each(|pid| kill(pid as u32));
    }
}

/// The text of a whole answer, streamed or not.
fn text_of(body: &str) -> String {
    let parts =
        body.lines().map(|line| line.trim_start_matches("data: ")).filter(|line| line.starts_with('{'));
    parts
        .map(|part| {
            serde_json::from_str::<Value>(part).unwrap()["choices"][0]["text"]
                .as_str()
                .unwrap_or(part)
                .to_owned()
        })
        .collect()
}

fn expected(name: &str, tokens: usize) -> String {
    (0..tokens).map(|token| format!("{name}-{token};")).collect()
}

#[track_caller]
fn assert_completes(connection: std::net::TcpStream, name: &str, tokens: usize) {
    assert_eq!(text_of(&Answer::on(connection).unwrap().text().unwrap()), expected(name, tokens));
}

/// Asserts OpenAI's shape too. Returns the head.
#[track_caller]
fn assert_rejected(connection: io::Result<std::net::TcpStream>, status: u16, phrase: &str) -> String {
    let answer = connection.and_then(Answer::on).unwrap();
    let (got, head, text) = (answer.status, answer.head.clone(), answer.text().unwrap());
    let error = &serde_json::from_str::<Value>(&text).unwrap()["error"];
    assert_eq!(got, status, "{text}");
    assert!(error["message"].as_str().unwrap().contains(phrase), "{text}");
    assert!(
        error["type"].is_string() && error["code"].is_string() && head.contains("application/json"),
        "{text}"
    );
    head
}
