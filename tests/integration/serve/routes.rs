//! Routing, what passes through, and the limits.

use super::*;

#[test]
fn requests_go_to_their_model_with_their_headers_and_path() {
    on_site(2, "", |mut site| {
        site.model("team/a-1.5", "aliases = ['tuned']").model("b", "");
        let _serve = site.serve();
        site.ask("team/a-1.5");
        site.ask("b");
        assert_completes(site.post("tuned", "").unwrap(), "team/a-1.5", 1);

        let post = |path: &str, headers, body: &str| {
            http::send(site.address, &format!("POST {path}"), headers, body.as_bytes())
        };
        let chunked = "Authorization: Bearer Secret\r\nTransfer-Encoding: chunked\r\n";
        let head = post("/v1/chat?x=1", chunked, "5\r\n{\"mod\r\n8\r\nel\":\"b\"}\r\n0\r\n\r\n")
            .and_then(Answer::on)
            .unwrap()
            .head;
        for line in ["x-key: bearer secret", "x-length: 13", "x-path: post /v1/chat?x=1 "] {
            assert!(head.contains(line), "{head}");
        }
        let field = |name, value| {
            format!("--cut\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
        };
        let form = field("file", "name=\"model\"\r\n\r\ntuned") + &field("model", "b") + "--cut--\r\n";
        assert_completes(
            post("/v1/audio", "Content-Type: multipart/form-data; boundary=cut\r\n", &form).unwrap(),
            "b",
            1,
        );
        assert_completes(post("/tokenize?model=team%2Fa-1.5", "", "").unwrap(), "team/a-1.5", 1);

        assert_rejected(site.post("c", ""), 404, "there is no model \"c\"");
        assert_rejected(
            post("/v1/completions", "", r#"{"messages":[{"model":"b"}]}"#),
            400,
            "name a `model`",
        );
        assert_rejected(post("/v1/completions", "", "{\"model\":"), 400, "cannot read the request's model");

        let list: Value = serde_json::from_str(&http::get(site.address, "/v1/models").1).unwrap();
        assert_eq!(
            Vec::from_iter(list["data"].as_array().unwrap().iter().map(|model| &model["id"])),
            ["team/a-1.5", "tuned", "b"]
        );
        assert_eq!(
            ["team%2Fa-1.5", "c"].map(|name| http::get(site.address, &format!("/v1/models/{name}")).0),
            [200, 404]
        );
        assert_eq!(site.scrape().find("serve_requests_total", &[r#"model="b""#, "200"]), Some(3.0));
    });
}

/// Each case here is one in which a router's default would differ.
#[test]
fn own_routes_take_any_method_and_trailing_slashes_and_other_requests_pass_unchanged() {
    on_site(1, "", |mut site| {
        site.model("team/a", "");
        let _serve = site.serve();
        let send = |line: &str, headers, body: &str| {
            http::send(site.address, line, headers, body.as_bytes()).and_then(Answer::on).unwrap()
        };
        for method in ["GET", "HEAD", "POST"] {
            for path in
                ["/health/", "/ready//?x=1", "/v1/models/", "/v1/models/team/a", "/v1/models/team%2Fa/"]
            {
                let Answer { status, head, .. } = send(&format!("{method} {path}"), "", "");
                assert!(status == 200 && head.contains("content-type: application/json"), "{path}: {head}");
            }
        }
        assert_rejected(http::send(site.address, "GET /v1/models/%FF", "", b""), 404, "there is no model");
        assert_rejected(http::send(site.address, "DELETE /v1/models/team/a", "", b""), 405, "reload");
        assert_eq!(site.count("team/a asked"), 0);

        for path in ["/", "/v1/chat//?x=1", "//health", "/%68ealth", "/v1/%ff"] {
            let head = send(&format!("POST {path}"), "", "{}").head;
            assert!(head.contains(&format!("x-path: post {path} ")), "{head}");
        }
        let wrong_length = "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n";
        let head = send("POST /v1/chat", wrong_length, "2\r\n{}\r\n0\r\n\r\n").head;
        assert!(head.contains("x-length: 2\r"), "{head}");
        // Over axum's own default limit of 2 MB.
        let head = send("POST /v1/chat", "", &" ".repeat(3_000_000)).head;
        assert!(head.contains("x-length: 3000000\r"), "{head}");
    });
}

#[test]
fn a_client_that_hangs_up_ends_its_request_wherever_it_is() {
    on_site(1, "", |mut site| {
        site.model("a", &format!("env.WAIT_FOR = {:?}", site.path("go")));
        let _serve = site.launch();
        let queued = site.post("a", "");
        site.wait_for("a", "waiting", 1);
        drop(queued);
        site.wait_for("a", "waiting", 0);
        fs::write(site.path("go"), "").unwrap();

        drop(site.stream("a"));
        wait_until("the stream is dropped", || site.count("a dropped") == 1);
        let silent = site.post("a", r#","pause_ms":600000"#);
        wait_until("the model has it", || site.count("a asked") == 2);
        drop(silent);
        wait_until("that is dropped too", || site.count("a dropped") == 2);
        site.wait_for("a", "in_flight", 0);
    });
}

#[test]
fn past_each_limit_the_answer_is_an_openai_error() {
    on_site(1, "max_queue = 2\nmax_wait = 3s\nmax_body = 1KiB", |mut site| {
        site.model("a", &format!("env.WAIT_FOR = {:?}", site.path("never")));
        let _serve = site.launch();
        let large = format!(r#","prompt":"{}""#, "x".repeat(8 << 20));
        assert_rejected(site.post("a", &large), 413, "larger than max_body, which is 1 KiB");
        let asks_first = "Content-Length: 9999\r\nExpect: 100-continue\r\n";
        assert_rejected(http::send(site.address, "POST /v1/completions", asks_first, b""), 413, "max_body");
        let chunks = format!("400\r\n{}\r\n", "x".repeat(1024)).repeat(2);
        assert_rejected(
            http::send(site.address, "POST /", "Transfer-Encoding: chunked\r\n", chunks.as_bytes()),
            413,
            "max_body",
        );

        assert_eq!(site.scrape().find("serve_requests_total", &[r#"model="""#, "413"]), Some(3.0));

        let waiting = [site.post("a", ""), site.post("a", "")];
        site.wait_for("a", "waiting", 2);
        assert!(assert_rejected(site.post("a", ""), 429, "2 requests wait for a").contains("retry-after: 1"));
        for connection in waiting {
            assert_rejected(connection, 503, "a did not come up within 3s; it is starting");
        }
        assert_eq!(["/health", "/ready"].map(|path| http::get(site.address, path).0), [200, 503]);
    });
}

#[test]
fn one_model_needs_only_flags_and_a_bad_file_is_named_with_its_line() {
    on_site(1, "idle = soon", |site| {
        let flags = format!(
            "serve --listen {} --name solo --port {} -- {}",
            site.address.port(),
            free_port(),
            Site::command()
        );
        let mut serve = site.rig.start_cuwake(&flags);
        assert_eq!(serve.address(), site.address);
        for body in ["{}", "not=json"] {
            let connection = http::send(site.address, "POST /v1/completions", "", body.as_bytes());
            assert_completes(connection.unwrap(), "solo", 1);
        }
        assert_eq!(site.rig.status("solo")["path"], "direct");
        site.rig.cuwake(&flags).exits(3, &["another cuwake serve has a model named solo"]);

        fs::write(site.path("bad.toml"), &site.text).unwrap();
        site.rig
            .cuwake(&format!("serve {}", site.path("bad.toml").display()))
            .exits(2, &["bad.toml:2: expected a time"]);
        site.rig.cuwake("serve missing.toml").exits(2, &["cannot read missing.toml"]);
        site.rig.cuwake("serve models.toml --port 1").exits(2, &["cannot be used with"]);
        site.rig.cuwake("serve --name x").exits(2, &["x needs a command"]);
    });
}
