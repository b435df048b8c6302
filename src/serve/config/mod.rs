//! serve's settings: reads the file, applies the overrides and the defaults, and checks the result.
//! `docs/serve.md` lists the keys.

mod keys;
#[cfg(test)]
mod tests;
pub mod values;

use std::collections::BTreeMap;
use std::io::Read;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use toml::Spanned;

pub use self::keys::{Keys, ModelKeys, ModelSource, ServeOptions};
use self::values::{Key, List};
use crate::abi::settings::Settings;
use crate::abi::units::{Bytes, GIB, MIB};
use crate::os::failure::Failure;
use crate::store::{self, Store};

/// Of the file.
const MOST_BYTES: u64 = MIB;
/// They stand in for `api_keys` and `admin_keys`, and are kept from the models.
pub const KEY_VARIABLES: [&str; 2] = ["CUWAKE_API_KEY", "CUWAKE_ADMIN_KEY"];

/// The checked settings, with every default filled in.
#[derive(Debug)]
pub struct Config {
    pub listen: SocketAddr,
    pub store: Option<String>,
    pub host_memory: Option<u64>,
    pub max_queue: usize,
    pub max_wait: Duration,
    pub max_body: u64,
    pub keep_models: bool,
    pub health_timeout: Duration,
    pub api_keys: Vec<blake3::Hash>,
    pub admin_keys: Vec<blake3::Hash>,
    pub origins: Vec<String>,
    pub models: Vec<Model>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    pub name: String,
    pub aliases: Vec<String>,
    pub port: u16,
    /// The user gave no port, so a higher one may be used if `port` is taken.
    pub takes_any_port: bool,
    /// The command's words and the values in `env` may hold `{name}` and `{port}`.
    pub command: Vec<String>,
    pub snapshot: Option<String>,
    pub has_auto_snapshot: bool,
    pub env: BTreeMap<String, String>,
    pub health: String,
    pub log: Option<PathBuf>,
    pub start_timeout: Duration,
    pub gpu_memory: Option<u64>,
    pub drop_cache: bool,
    pub idle: Option<Duration>,
    pub min_stay: Duration,
    /// The host and port of a server that serve does not run.
    pub url: Option<String>,
    /// Those that it may use, by NVML's numbers. With `gpu_count` it gets that many of them.
    pub gpus: Option<Vec<u32>>,
    pub gpu_count: Option<usize>,
    pub is_pinned: bool,
    pub is_lazy: bool,
    pub priority: i32,
}

/// The offset in the file that an error is about, and its message.
type ConfigError = (Option<usize>, String);

impl Config {
    pub fn of(ServeOptions { models, mut overrides }: ServeOptions) -> anyhow::Result<Self> {
        let made = match models {
            ModelSource::File(path) => match read_file(&path) {
                Ok(bytes) => Self::parse(&bytes, overrides).map_err(|why| format!("{}{why}", path.display())),
                Err(error) => Err(format!("cannot read {}: {error}", path.display())),
            },
            ModelSource::One(model) => {
                overrides.model.push(Spanned::new(0..0, *model));
                Self::merge(overrides, Keys::default()).map_err(|(_, why)| why)
            }
        };
        Ok(made.map_err(Failure::Usage)?)
    }

    /// An error starts with a colon, so that the caller can put the file's name before it.
    fn parse(bytes: &[u8], overrides: Keys) -> Result<Self, String> {
        let text = values::tidy(bytes)?;
        let file = toml::from_str(&text)
            .map_err(|error| (error.span().map(|span| span.start), error.message().to_owned()));
        file.and_then(|file| Self::merge(overrides, file)).map_err(|(offset, why)| match offset {
            Some(offset) => {
                let number = text.as_bytes().iter().take(offset).filter(|byte| **byte == b'\n').count();
                // The message goes to a log, and a key must not.
                let line = text.lines().nth(number).filter(|_| !text.contains("_key")).unwrap_or_default();
                format!(":{}: {why}\n    {}", number + 1, line.trim())
            }
            None => format!(": {why}"),
        })
    }

    fn merge(overrides: Keys, file: Keys) -> Result<Self, ConfigError> {
        let store = overrides.store.or(file.store).map(|store| store.0);
        let store = Store::if_named(store.as_deref()).map_err(|error| (None, format!("store: {error:#}")))?;
        let mut config = Self {
            listen: overrides
                .listen
                .or(file.listen)
                .map_or(([127, 0, 0, 1], 8000).into(), |address| address.0),
            store: store.map(|store| store.location),
            host_memory: overrides.host_memory.or(file.host_memory).map(|size| size.0),
            max_queue: overrides.max_queue.or(file.max_queue).map_or(1024, |count| count.0),
            max_wait: overrides.max_wait.or(file.max_wait).map_or(Duration::from_secs(120), |time| time.0),
            max_body: overrides.max_body.or(file.max_body).map_or(32 * MIB, |size| size.0),
            keep_models: overrides.keep_models.or(file.keep_models).is_some_and(|it| it.0),
            health_timeout: overrides
                .health_timeout
                .or(file.health_timeout)
                .map_or(Duration::from_secs(15), |it| it.0),
            api_keys: keys_of(file.api_keys, KEY_VARIABLES[0])?,
            admin_keys: keys_of(file.admin_keys, KEY_VARIABLES[1])?,
            origins: overrides
                .origins
                .or(file.origins)
                .into_iter()
                .flat_map(|list| list.0)
                .map(|it| it.0)
                .collect(),
            models: Vec::new(),
        };
        if config.host_memory.is_some() && config.store.is_none() {
            return Err((None, "host_memory needs a store to move images to; set `store`".to_owned()));
        }
        let idle = overrides.idle.or(file.idle).map_or(Some(Duration::from_secs(300)), |idle| idle.0);
        let min_stay = overrides.min_stay.or(file.min_stay).map_or(Duration::from_secs(5), |time| time.0);
        let auto_snapshot = overrides.auto_snapshot.or(file.auto_snapshot).is_some_and(|it| it.0);
        for keys in overrides.model.into_iter().chain(file.model) {
            let place = Some(keys.span().start);
            let model = config
                .model_of(keys.into_inner(), idle, min_stay, auto_snapshot)
                .map_err(|(at, why)| (at.or(place), why))?;
            config.models.push(model);
        }
        match config.models.is_empty() {
            true => Err((None, "there is no model; add a [[model]] with a name and a command".to_owned())),
            false => Ok(config),
        }
    }

    fn model_of(
        &self,
        keys: ModelKeys,
        idle: Option<Duration>,
        min_stay: Duration,
        auto_snapshot: bool,
    ) -> Result<Model, ConfigError> {
        let invalid = |why: String| (None, why);
        let name = keys.name.ok_or_else(|| invalid("this model needs a name".to_owned()))?.0;
        let words = keys.command.map_or(Vec::new(), |words| words.0);
        let (url, is_run) = (keys.url.map(|url| url.0), !words.is_empty() || keys.snapshot.is_some());
        if is_run == url.is_some() {
            return Err(invalid(format!("{name} needs a command, a snapshot or both, or else a url")));
        }
        let gpus = keys.gpus.map(|list| Vec::from_iter(list.0.into_iter().map(|gpu| gpu.0)));
        let gpu_count = keys.gpu_count.map(|count| count.0);
        if (gpus.is_some() || gpu_count.is_some())
            && (url.is_some() || keys.env.contains_key("CUDA_VISIBLE_DEVICES"))
        {
            return Err(invalid(format!(
                "serve cannot choose the GPUs of {name}, which has a url or CUDA_VISIBLE_DEVICES"
            )));
        }
        let may_be_saved =
            url.is_none() && keys.snapshot.is_none() && gpus.as_ref().is_none_or(|it| !it.is_empty());
        let has_auto_snapshot = keys.auto_snapshot.map_or(auto_snapshot && may_be_saved, |it| it.0);
        if has_auto_snapshot && !may_be_saved {
            return Err(invalid(format!(
                "{name} has a url, a snapshot or no GPU, so leave its auto_snapshot out"
            )));
        }
        if keys.snapshot.is_some() && self.store.is_none() {
            return Err(invalid(format!("the snapshot of {name} needs a store; set `store`")));
        }
        let takes_any_port = keys.port.is_none()
            && keys.snapshot.is_none()
            && words.iter().any(|word| word.contains("{port}"));
        let next_port = u16::try_from(usize::from(self.listen.port()) + 1 + self.models.len()).ok();
        let port = keys
            .port
            .map(|port| port.0)
            .or(url.as_ref().map(|_| 0))
            .or(next_port.filter(|_| takes_any_port && self.listen.port() != 0));
        let port = port.ok_or_else(|| {
            invalid(format!("{name} needs the port that its server listens on, or {{port}} in its command"))
        })?;
        if url.is_none() && (port == self.listen.port() || self.models.iter().any(|other| other.port == port))
        {
            return Err(invalid(format!(
                "port {port} is taken by serve or an earlier model; give {name} another"
            )));
        }
        if let Some(twice) = keys.aliases.iter().chain([&name]).find(|name| self.index_of(name).is_some()) {
            return Err(invalid(format!("an earlier model is called {twice} too")));
        }
        let mut env = default_variables();
        let settings = [
            ("CUWAKE_ENGINE", keys.engine.map(|engine| engine.0)),
            ("CUWAKE_POOL", keys.pool.map(|pool| pool.0)),
        ];
        let settings =
            settings.into_iter().filter_map(|(variable, value)| Some((variable.to_owned(), None, value?)));
        let given = keys
            .env
            .into_iter()
            .map(|(variable, value)| (variable, Some(value.span().start), value.into_inner().0));
        for (variable, place, value) in given.chain(settings) {
            check_variable(&variable, &value).map_err(|why| (place, why))?;
            env.insert(variable, value);
        }
        Ok(Model {
            aliases: keys.aliases,
            port,
            takes_any_port,
            command: words,
            snapshot: keys.snapshot.map(|snapshot| snapshot.0),
            has_auto_snapshot,
            env,
            health: keys.health.map_or("/health".to_owned(), |path| path.0),
            log: keys.log,
            start_timeout: keys.start_timeout.map_or(Duration::from_secs(900), |time| time.0),
            drop_cache: keys.drop_cache.is_some_and(|it| it.0),
            url,
            gpus,
            gpu_count,
            is_pinned: keys.pinned.is_some_and(|it| it.0),
            is_lazy: keys.lazy.is_some_and(|it| it.0),
            priority: keys.priority.map_or(0, |it| it.0),
            gpu_memory: keys.gpu_memory.map(|size| size.0),
            idle: keys.idle.map_or(idle, |idle| idle.0),
            min_stay: keys.min_stay.map_or(min_stay, |time| time.0),
            name,
        })
    }

    fn index_of(&self, name: &str) -> Option<usize> {
        self.models.iter().position(|model| model.names().any(|own| own == name))
    }

    /// The limit on the total size of all buffered request bodies.
    pub fn max_buffered(&self) -> u64 {
        GIB.max(4 * self.max_body)
    }
}

impl Model {
    pub fn names(&self) -> impl Iterator<Item = &String> {
        [&self.name].into_iter().chain(&self.aliases)
    }

    /// True if a server that was started as `other` can go on as this.
    pub fn starts_like(&self, other: &Self) -> bool {
        let launch = |it: &Self| {
            let port = Some(it.port).filter(|_| !it.takes_any_port);
            (it.command.clone(), it.env.clone(), it.snapshot.clone(), it.url.clone(), port, it.log.clone())
        };
        launch(self) == launch(other) && (&self.gpus, self.gpu_count) == (&other.gpus, other.gpu_count)
    }

    /// False if the file says that it takes nothing of this host's GPUs.
    pub fn may_use_gpus(&self) -> bool {
        self.url.is_none() && self.gpus.as_ref().is_none_or(|gpus| !gpus.is_empty())
    }
}

fn read_file(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MOST_BYTES + 1).read_to_end(&mut bytes)?;
    let too_large =
        || std::io::Error::other(format!("it is larger than {}; is it the right file?", Bytes(MOST_BYTES)));
    if bytes.len() as u64 > MOST_BYTES { Err(too_large()) } else { Ok(bytes) }
}

fn keys_of(in_file: Option<List<Key>>, variable: &str) -> Result<Vec<blake3::Hash>, ConfigError> {
    let in_variable = std::env::var_os(variable).map(|key| key.to_string_lossy().parse::<Key>());
    let in_variable = in_variable.transpose().map_err(|why| (None, format!("{variable}: {why}")))?;
    Ok(in_file.into_iter().flat_map(|list| list.0).chain(in_variable).map(|key| key.0).collect())
}

/// The variables that every model gets: defaults for those that serve's environment leaves unset, and the cache
/// directory as an absolute path.
fn default_variables() -> BTreeMap<String, String> {
    let defaults = [
        ("CUWAKE_ENGINE", "direct"),
        // SGLang's health check would run a generation, which fails while it is checkpointed and starts its watchdog.
        ("SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION", "0"),
        // PyTorch would end a rank whose NCCL watchdog has waited 8 minutes in a CUDA call.
        ("TORCH_NCCL_ENABLE_MONITORING", "0"),
        // vLLM would count the time off the GPU against a step under way. It waits in milliseconds that must fit 31 bits.
        ("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "2000000"),
    ];
    let is_unset =
        |(variable, _): &(&str, &str)| std::env::var_os(variable).is_none_or(|value| value.is_empty());
    defaults
        .into_iter()
        .filter(is_unset)
        .chain(store::variable_for_children())
        .map(|(variable, value)| (variable.to_owned(), value.to_owned()))
        .collect()
}

fn check_variable(variable: &str, value: &str) -> Result<(), String> {
    if ["CUWAKE_NAME", "CUWAKE_RUNTIME_DIR"].contains(&variable) {
        return Err(format!("serve finds its models by {variable}, so a model cannot set it"));
    }
    if variable.is_empty() || variable.contains(['=', '\0']) || value.contains('\0') {
        return Err(format!("{variable:?} cannot be set in an environment"));
    }
    let (_, bad) = Settings::read(|wanted| (wanted == variable).then(|| value.into()));
    bad.first().map_or(Ok(()), |bad| Err(bad.to_string()))
}
