//! What clients of vLLM and SGLang expect, and clients that misbehave.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::*;

fn listed(site: &Site) -> Vec<Value> {
    serde_json::from_str::<Value>(&http::get(site.address, "/v1/models").1).unwrap()["data"]
        .as_array()
        .unwrap()
        .clone()
}

#[test]
fn the_list_has_each_server_s_fields_and_an_alias_reaches_it_as_its_own_name() {
    on_site(1, "min_stay = 0", |mut site| {
        let _serve = site.model("a", "aliases = ['gpt-4']").model("b", "").serve();
        assert!(listed(&site).iter().all(|entry| entry["max_model_len"] == 4096));
        assert_eq!(site.states(["a", "b"]), ["parked", "awake"]);
        let body = |name| {
            format!(
                r#"{{"bias": [-Infinity, NaN], "x": {{"model": "gpt-4"}}, "model" : "{name}", "echo": 1}}"#
            )
        };
        assert_eq!(site.call("POST /v1/completions", "", &body("gpt-4")), (200, body("a")));
        let form = |name| {
            let field = |key, value| {
                format!("--cut\r\nContent-Disposition: form-data; name=\"{key}\"\r\n\r\n{value}\r\n")
            };
            field("echo", "gpt-4") + &field("model", name) + "--cut--\r\n"
        };
        let is_form = "Content-Type: multipart/form-data; boundary=cut\r\n";
        assert_eq!(site.call("POST /v1/audio", is_form, &form("gpt-4")), (200, form("a")));
        let by_query =
            http::send(site.address, "POST /tokenize?model=gpt-4", "", b"").and_then(Answer::on).unwrap();
        assert!(by_query.head.contains("/tokenize?model=a "));
    });
}

#[test]
fn an_adapter_that_is_loaded_at_run_time_is_listed_and_routed_unchanged() {
    on_site(2, "", |mut site| {
        let _serve = site.model("a", "").model("b", "").serve();
        let adapter = r#"{"lora_name": "adapter"}"#;
        assert_eq!(site.call("POST /v1/load_lora_adapter?model=b", "", adapter).0, 200);
        assert_eq!(
            Vec::from_iter(listed(&site).iter().map(|entry| entry["id"].clone())),
            ["a", "b", "adapter"]
        );
        assert_completes(site.post("adapter", "").unwrap(), "b", 1);
        assert!(
            site.call("POST /v1/completions", "", r#"{"model":"adapter","echo":1}"#).1.contains("adapter")
        );
        assert_eq!(site.call("POST /v1/unload_lora_adapter", "", adapter).0, 200);
        assert_rejected(site.post("adapter", ""), 404, "there is no model");
    });
}

#[test]
fn a_response_is_found_by_its_id() {
    on_site(1, "min_stay = 0", |mut site| {
        let _serve = site.model("a", "").model("b", "").serve();
        ["a", "b"]
            .iter()
            .for_each(|name| _ = site.call("POST /v1/responses", "", &format!(r#"{{"model":"{name}"}}"#)));
        assert!(site.call("GET /v1/responses/resp_a", "", "").1.contains(r#""id":"a""#));
        assert!(
            site.call("POST /v1/responses", "", r#"{"previous_response_id":"resp_b"}"#).1.contains("resp_b")
        );
        assert_eq!(site.call("GET /v1/responses/resp_c", "", "").0, 400);
    });
}

#[test]
fn an_answer_that_is_cut_resets_an_http_1_0_client_and_a_whole_one_does_not() {
    on_site(1, "", |mut site| {
        let _serve = site.model("a", "").serve();
        let ask = |tokens: u32| {
            let body = format!(r#"{{"stream":true,"pause_ms":5,"max_tokens":{tokens}}}"#);
            let mut client = TcpStream::connect(site.address).unwrap();
            write!(client, "POST /v1/completions HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len())
                .unwrap();
            client
        };
        assert!(io::read_to_string(ask(3)).unwrap().contains("[DONE]"));
        let mut client = ask(100_000);
        client.read_exact(&mut [0; 500]).unwrap();
        kill(site.pid("a"));
        assert_eq!(io::read_to_string(client).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    });
}

#[test]
fn clients_that_hang_up_cost_no_threads() {
    on_site(1, "", |mut site| {
        let serve = site.model("a", "").serve();
        let threads = || fs::read_dir(format!("/proc/{}/task", serve.pid())).unwrap().count();
        let before = threads();
        for path in ["/metrics", "/cuwake/status"].repeat(3) {
            let clients =
                Vec::from_iter((0..150).map(|_| http::send(site.address, &format!("GET {path}"), "", b"")));
            std::thread::sleep(std::time::Duration::from_millis(30));
            drop(clients);
            assert!(threads() < before + 32);
        }
        assert_eq!(http::get(site.address, "/metrics").0, 200);
    });
}

#[test]
fn an_alias_that_may_name_an_adapter_never_reaches_the_base_model() {
    on_site(2, "", |mut site| {
        let flagged = format!("command = '{} --enable-lora'\naliases = ['tuned']", Site::command());
        let _serve = site.model("a", "aliases = ['adapter']").custom_model("b", &flagged).serve();
        for verb in ["load", "unload"] {
            assert_eq!(site.call(&format!("POST /v1/{verb}_lora_adapter?model=a"), "", "{}").0, 200);
        }
        for name in ["adapter", "tuned"] {
            let body = format!(r#"{{"model":"{name}","prompt":"echo"}}"#);
            assert_eq!(site.call("POST /v1/completions", "", &body), (200, body));
        }
    });
}

#[test]
fn a_name_that_a_model_s_earlier_server_had_is_not_used_after_a_reload() {
    on_site(1, "", |mut site| {
        let named = |served| format!("command = '{} {served} {{port}} 16'", program("model"));
        let _serve = site.custom_model("a", &named("old")).serve();
        let body = |name| format!(r#"{{"model":"{name}","prompt":"echo"}}"#);
        assert_eq!(site.call("POST /v1/completions", "", &body("a")), (200, body("old")));
        fs::write(site.path("models.toml"), site.text.replace(&named("old"), &named("new"))).unwrap();
        site.operate("reload");
        assert_eq!(site.call("POST /v1/completions", "", &body("a")), (200, body("new")));
    });
}

#[test]
fn connections_that_send_nothing_make_room_for_those_that_wait() {
    on_site(1, "", |mut site| {
        site.model("a", "");
        let _serve = site.launch_with(site.rig.command("prlimit").arg("--nofile=128").arg(&*CUWAKE));
        site.ask("a");
        let silent = Vec::from_iter((0..40).map(|_| TcpStream::connect(site.address).unwrap()));
        site.ask("a");
        // Long before the time that any client may be silent for.
        silent[0].set_read_timeout(Some(crate::rig::PATIENCE / 2)).unwrap();
        assert_eq!((&silent[0]).read(&mut [0]).unwrap(), 0);
    });
}

#[test]
fn the_queue_of_a_model_that_does_not_come_up_leaves_memory_for_the_others() {
    on_site(1, "max_body = 256MiB", |mut site| {
        let keys = format!("lazy = true\ngpus = []\nenv.WAIT_FOR = {:?}", site.path("never"));
        let _serve = site.model("a", "").model("never", &keys).serve();
        let body = vec![b' '; 180 << 20];
        let send = || http::send(site.address, "POST /cuwake/upstream/never/v1/completions", "", &body);
        let _waiting = [send(), send()];
        site.wait_for("never", "waiting", 2);
        assert_rejected(send(), 429, "try again soon");
        site.ask("a");
    });
}
