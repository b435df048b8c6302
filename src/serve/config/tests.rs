use super::*;

const MODEL: &str = "[[model]]\nname = 'a'\ncommand = 'serve {port}'\n";

fn parse(text: &str) -> Result<Config, String> {
    Config::parse(text.as_bytes(), Keys::default())
}

#[test]
fn it_reads_as_people_type_it() {
    for size in ["16G", "16 GiB", "\"16 gib\"", "'16Gi'", "17179869184", "16G # for two"] {
        for time in ["5m", "300s", "\"5 min\"", "300"] {
            let text = format!("\u{feff}store = '/tmp'\nhost_memory = {size}\nidle={time}\n{MODEL}");
            let config = parse(&text.replace('\n', "\r\n")).unwrap();
            assert_eq!(
                (config.host_memory, config.models[0].idle),
                (Some(16 * GIB), Some(Duration::from_secs(300)))
            );
        }
    }
}

#[test]
fn each_model_gets_its_own_port_words_and_overrides() {
    let config = parse(
        r#"
        listen = 0.0.0.0:9000
        min_stay = 1s
        [[model]]
        name = "meta/llama-3.1"
        command = """
            vllm serve 'my model' \
              --port={port} --served-model-name {name} -cc '{"mode":0}'
        """
        idle = never
        env = { CUDA_VISIBLE_DEVICES = 1, SCALE = 1.0 }
        [[model]]
        name = "qwen"
        aliases = ["lora"]
        command = ["sglang", "--port", 7]
        port = 7
        min_stay = 0
        engine = "Staged"
        "#,
    )
    .unwrap();
    let [llama, qwen] = &config.models[..] else { panic!("{config:?}") };
    let words = [
        "vllm",
        "serve",
        "my model",
        "--port={port}",
        "--served-model-name",
        "{name}",
        "-cc",
        "{\"mode\":0}",
    ];
    assert_eq!(llama.command, words);
    assert_eq!([llama, qwen].map(|model| (model.port, model.takes_any_port)), [(9001, true), (7, false)]);
    assert_eq!((llama.idle, llama.min_stay.as_secs(), qwen.min_stay.as_secs()), (None, 1, 0));
    assert_eq!(
        [&llama.env["CUDA_VISIBLE_DEVICES"], &llama.env["SCALE"], &qwen.env["CUWAKE_ENGINE"]],
        ["1", "1.0", "staged"]
    );
    assert_eq!((config.index_of("lora"), &*qwen.command[2]), (Some(1), "7"));
}

#[test]
fn a_value_in_quotes_reads_as_the_value() {
    let template =
        format!("max_queue = ~7~\n{MODEL}port = ~9~\ngpus = [~1~]\npinned = ~true~\npriority = ~-2~");
    let text = |quote| template.replace('~', quote);
    let [bare, quoted] = ["", "'"].map(|quote| parse(&text(quote)).unwrap());
    assert_eq!((quoted.max_queue, quoted.models[0].priority, &quoted.models), (7, -2, &bare.models));
}

#[test]
fn a_comment_in_a_command_ends_with_its_line() {
    for quotes in ["\"\"\"", "'''"] {
        let command = "serve {port} \\\n  # --old 1 \\\n  --color '# 1' \\\n  --new 2 # why \\\n  --last";
        let config =
            parse(&format!("[[model]]\nname = 'a'\ncommand = {quotes}\n{command}\n{quotes}")).unwrap();
        assert_eq!(config.models[0].command, ["serve", "{port}", "--color", "# 1", "--new", "2", "--last"]);
    }
}

#[test]
fn a_multi_line_string_is_left_as_it_is() {
    let inside = "pool = 4G\n  idle = 5m # or so\n";
    for quotes in ["\"\"\"", "'''"] {
        let text =
            format!("# {quotes}\nidle = 1m\n{MODEL}env.A = {quotes}\n{inside}{quotes}\n  min_stay = 2s\n");
        for newline in ["\n", "\r\n"] {
            let model = &parse(&text.replace('\n', newline)).unwrap().models[0];
            assert_eq!(model.env["A"], inside);
            assert_eq!((model.idle, model.min_stay.as_secs()), (Some(Duration::from_secs(60)), 2));
        }
    }
}

#[test]
fn a_mistake_is_named_with_its_line() {
    let cases = [
        (format!("\n\nidel = '5m'\n{MODEL}"), ":3: unknown field `idel`"),
        (format!("{MODEL}prot = 1"), ":4: unknown field `prot`"),
        (format!("{MODEL}words = []"), ":4: unknown field `words`"),
        (format!("{MODEL}idle = 5 fortnights"), ":4: expected a time"),
        (format!("{MODEL}gpu_memory = 16"), ":4: add a unit"),
        (format!("{MODEL}port = 70000"), ":4: expected a port"),
        (format!("{MODEL}engine = 'turbo'"), ":4: expected one of staged"),
        (format!("{MODEL}health = 'ping'"), ":4: expected a path"),
        (format!("{MODEL}[model.env]\nA = 1\nCUWAKE_THREADS = 0"), ":6: CUWAKE_THREADS=\"0\": expected"),
        (format!("{MODEL}env.CUWAKE_NAME = 'b'"), ":4: serve finds its models by"),
        (format!("{MODEL}{MODEL}"), ":4: an earlier model is called a too"),
        (format!("{MODEL}[[model]]\nname = 'b'\ncommand = 'x'\nport = 8001"), ":4: port 8001 is taken"),
        (format!("max_wait = 0\n{MODEL}"), ":1: 0 would let nothing through"),
        (format!("max_queue = 0\n{MODEL}"), ":1: expected a number from 1"),
        (format!("store = 'ftp://x'\n{MODEL}"), ":1: ftp:// is no kind of store"),
        ("[[model]]\nname = 'a b'".to_owned(), ":2: expected up to 63 letters"),
        ("[[model]]\nname = 'a'".to_owned(), ":1: a needs a command"),
        ("[[model]]\nname = 'a'\ncommand = 'x'".to_owned(), ":1: a needs the port"),
        ("[[model]]\nname = 'a'\ncommand = 'x \"y'".to_owned(), ":3: a quote in this command"),
        ("\n[[model]\n".to_owned(), ":2: "),
        (format!("{MODEL}url = 'http://b:1'"), ":1: a needs a command, a snapshot or both, or else a url"),
        ("[[model]]\nname = 'a'\nurl = 'https://b'".to_owned(), ":3: expected http://HOST:PORT"),
        (format!("{MODEL}gpus = ['first']"), ":4: expected a GPU's number"),
        (format!("{MODEL}gpus = 0\nenv.CUDA_VISIBLE_DEVICES = 1"), ":1: serve cannot choose the GPUs"),
        (format!("origins = ['example.com']\n{MODEL}"), ":1: expected an origin"),
        (format!("api_keys = ['']\n{MODEL}"), ":1: a key is ASCII"),
        (String::new(), ": there is no model"),
    ];
    for (text, expected) in cases {
        let error = parse(&text.replace('\n', "\r\n")).unwrap_err();
        assert!(error.starts_with(expected), "{error}");
    }
    assert!(Config::parse(b"\n\xff\xfe", Keys::default()).unwrap_err().starts_with(":2: this is not UTF-8"));
}

#[test]
fn the_examples_read() {
    let in_pod = Keys { store: Some("/store".parse().unwrap()), ..Keys::default() };
    let config = Config::parse(include_bytes!("../../../examples/kubernetes/models.toml"), in_pod).unwrap();
    assert_eq!(config.models[0].snapshot.as_deref(), Some("llama-8b"));
    assert_eq!(parse(include_str!("../../../examples/models.toml")).unwrap().models.len(), 2);
}

#[test]
fn an_error_never_quotes_a_key() {
    for keys in ["api_keys = ['secret\u{e9}']", "admin_keys = 'secret key'", "api_keys = [secret]"] {
        let error = parse(&format!("{keys}\n{MODEL}")).unwrap_err();
        assert!(error.starts_with(":1: ") && !error.contains("secret"), "{error}");
    }
}
