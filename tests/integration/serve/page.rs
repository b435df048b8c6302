//! The page at /cuwake/, in headless Chromium through ChromeDriver.

use serde_json::json;

use super::*;
use crate::rig::skip;

struct Browser {
    address: SocketAddr,
    session: String,
    _driver: Running,
}

impl Browser {
    fn start(site: &Site) -> Option<Self> {
        if Command::new("chromedriver").arg("--version").output().is_err() {
            skip("chromedriver");
            return None;
        }
        let address = SocketAddr::from(([127, 0, 0, 1], free_port()));
        let _driver =
            Running::start(site.rig.command("chromedriver").arg(format!("--port={}", address.port())));
        wait_until("chromedriver listens", || std::net::TcpStream::connect(address).is_ok());
        let mut browser = Self { address, session: String::new(), _driver };
        let profile = format!("--user-data-dir={}", site.path("profile").display());
        let args = [
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-background-networking",
            "--no-proxy-server",
            &profile,
        ];
        let made = browser.call(
            "POST",
            "",
            json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": { "args": args } } } }),
        );
        browser.session = format!("/{}", made["sessionId"].as_str().unwrap_or_else(|| panic!("{made}")));
        Some(browser)
    }

    fn call(&self, method: &str, path: &str, body: Value) -> Value {
        let (line, body) = (format!("{method} /session{}{path}", self.session), body.to_string());
        let sent = http::send_to_host(self.address, "localhost", &line, "", body.as_bytes());
        serde_json::from_str::<Value>(&sent.and_then(Answer::on).and_then(Answer::text).unwrap()).unwrap()["value"].take()
    }

    fn on(&self, selector: &str, action: &str, body: Value) {
        let found = self.call("POST", "/element", json!({ "using": "css selector", "value": selector }));
        let id = found.as_object().and_then(|found| found.values().next()?.as_str()).unwrap();
        assert_eq!(self.call("POST", &format!("/element/{id}/{action}"), body), Value::Null, "{selector}");
    }

    #[track_caller]
    fn wait_for(&self, selector: &str, text: &str) {
        let script =
            json!({ "script": "return document.querySelector(arguments[0])?.outerHTML", "args": [selector] });
        let has_it = || {
            self.call("POST", "/execute/sync", script.clone()).as_str().is_some_and(|it| it.contains(text))
        };
        wait_until(&format!("{selector} shows {text}"), has_it);
    }
}

#[test]
fn it_shows_the_gpus_the_models_and_their_swaps_and_its_buttons_work() {
    on_site(1, "min_stay = 0\napi_keys = 'user'\nadmin_keys = 'boss'", |mut site| {
        let _serve = site.model("a", "").model("b", "").serve();
        let Some(browser) = Browser::start(&site) else { return };
        browser.call("POST", "/url", json!({ "url": format!("http://{}/cuwake/", site.address) }));
        browser.wait_for("#trouble", "give a valid API key");
        browser.on("#key", "value", json!({ "text": "boss" }));
        browser.wait_for("[data-model=a]", "parked");
        browser.wait_for("#gpus .bar", ">b 34 MiB<");
        for (action, state) in [("pin", "awake, pinned<"), ("unpin", ">awake<"), ("stop", ">down<")] {
            browser.on(&format!("[data-model=a] [name={action}]"), "click", json!({}));
            browser.wait_for("[data-model=a]", state);
        }
        browser.wait_for("#timeline", "class=\"waking\"");
        assert_eq!(site.states(["a", "b"]), ["down", "parked"]);
        browser.call("DELETE", "", json!({}));
    });
}
