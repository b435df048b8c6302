//! Keys, and pages of other origins.

use super::*;

const ASK_A: &str = r#"{"model":"a"}"#;

#[test]
fn a_key_is_checked_before_anything_wakes_and_only_the_admin_s_changes_things() {
    on_site(1, "api_keys = ['user']\nadmin_keys = 'boss'", |mut site| {
        let serve = site.model("a", "lazy = true").serve();
        let status = |line: &str, headers: &str| site.call(line, headers, ASK_A).0;
        for headers in ["", "Authorization: Bearer wrong\r\n", "Authorization: user\r\n"] {
            for line in
                ["POST /v1/completions", "GET /v1/models", "GET /cuwake/status", "POST /cuwake/load/a"]
            {
                assert_eq!(status(line, headers), 401, "{line} {headers}");
            }
        }
        for line in ["POST /cuwake/load/a", "POST /cuwake/reload", "GET /cuwake/upstream/a/health"] {
            assert_eq!(status(line, "Authorization: Bearer user\r\n"), 401);
        }
        assert_eq!(site.count("a started"), 0);
        assert_eq!(["GET /health", "GET /metrics", "GET /cuwake/"].map(|line| status(line, "")), [200; 3]);
        assert_eq!(status("POST /v1/completions", "X-Api-Key: user\r\n"), 200);
        let as_admin = "Authorization: bearer boss\r\nX-Forwarded-For: 192.0.2.1\r\n";
        assert_eq!(status("POST /cuwake/park/a", as_admin), 200);
        let passed = http::send(site.address, "POST /v1/completions", as_admin, ASK_A.as_bytes());
        assert!(passed.and_then(Answer::on).unwrap().head.contains("x-key: \r"));
        serve.wait_to_say("model= status=401");
    });
}

#[test]
fn without_a_key_the_routes_that_change_things_answer_no_relayed_client() {
    on_site(1, "", |mut site| {
        let _serve = site.model("a", "").serve();
        let relayed = http::send(site.address, "POST /cuwake/stop/a", "X-Forwarded-For: 192.0.2.1\r\n", b"");
        assert_rejected(relayed, 403, "only on loopback");
        assert_eq!(site.call("GET /cuwake/stop/a", "", "").0, 405);
        assert_eq!(site.states(["a"]), ["awake"]);
    });
}

#[test]
fn only_a_page_on_loopback_or_in_the_file_may_wake_a_model() {
    on_site(1, "origins = ['https://Chat.example/']", |mut site| {
        let _serve = site.model("a", "lazy = true").serve();
        let send = |line, headers: &str| {
            http::send(site.address, line, headers, ASK_A.as_bytes()).and_then(Answer::on).unwrap()
        };
        let preflight = |origin| {
            let asks =
                "Access-Control-Request-Method: POST\r\nAccess-Control-Request-Headers: authorization\r\n";
            send("OPTIONS /v1/completions", &format!("Origin: {origin}\r\n{asks}")).head
        };
        for origin in
            ["https://other.example", "http://localhost.example", "http://127.0.0.1.example", "null"]
        {
            assert!(!preflight(origin).contains("access-control-allow-origin"));
            for line in ["POST /v1/completions", "POST /cuwake/load/a"] {
                assert_eq!(send(line, &format!("Origin: {origin}\r\n")).status, 403);
            }
        }
        assert_eq!(send("GET /v1/responses/x", "Sec-Fetch-Site: cross-site\r\n").status, 403);
        assert_eq!(send("GET /v1/responses/x", "User-Agent: Mozilla/5.0\r\n").status, 503);
        assert_eq!(site.count("a started"), 0);
        for origin in ["https://chat.example", "http://localhost:5173", "http://[::1]:3000"] {
            let allowed = format!("access-control-allow-origin: {origin}\r");
            assert!(
                preflight(origin).contains(&allowed) && preflight(origin).contains("headers: authorization")
            );
            let answer = send("POST /v1/completions", &format!("Origin: {origin}\r\n"));
            assert!(answer.status == 200 && answer.head.contains(&allowed));
        }
    });
}

#[test]
fn a_server_s_own_routes_that_change_it_need_what_the_controls_need() {
    let changing = [
        "/update_weights_from_disk",
        "/sleep",
        "/props",
        "/v1/load_lora_adapter",
        "/v1/load_lora%5Fadapter",
        "/v1/../sleep",
    ];
    for (keys, refused) in [("api_keys = 'user'\nadmin_keys = 'boss'", 401), ("api_keys = 'user'", 403)] {
        on_site(1, keys, |mut site| {
            let _serve = site.model("a", "").serve();
            let status = |path: &str, key: &str| {
                let headers = format!("Authorization: Bearer {key}\r\nX-Forwarded-For: 192.0.2.1\r\n");
                site.call(&format!("POST {path}"), &headers, ASK_A).0
            };
            assert_eq!(changing.map(|path| status(path, "user")), [refused; 6]);
            assert_eq!(
                ["/tokenize", "/chat/completions", "/v1/embeddings"].map(|path| status(path, "user")),
                [200; 3]
            );
            assert_eq!(status("/sleep", "boss") == 200, keys.contains("boss"));
        });
    }
}

#[test]
fn a_browser_that_does_not_name_its_page_reaches_no_route_that_may_change_a_model() {
    on_site(1, "", |mut site| {
        let _serve = site.model("a", "").serve();
        let status = |path, headers| site.call(&format!("GET {path}"), headers, "").0;
        let browser = "User-Agent: Mozilla/5.0\r\n";
        assert_eq!(
            ["/flush_cache", "/cuwake/upstream/a/v1/models"].map(|path| status(path, browser)),
            [403; 2]
        );
        assert_eq!([status("/flush_cache", ""), status("/version", browser)], [200; 2]);
    });
}

#[test]
fn an_alias_reaches_a_server_that_shows_its_name_only_with_a_client_s_key() {
    on_site(1, "admin_keys = 'boss'", |mut site| {
        let _serve = site.model("a", "aliases = ['gpt-4']\nenv.NEEDS_KEY = 1").serve();
        let body = |name| format!(r#"{{"model":"{name}","prompt":"echo"}}"#);
        let both = "Authorization: Bearer its-own\r\nX-Api-Key: boss\r\n";
        assert_eq!(site.call("POST /v1/completions", both, &body("gpt-4")), (200, body("a")));
    });
}
