//! serve's settings: reads the file, applies the overrides and the defaults, and checks the result.
//! `docs/serve.md` lists the keys.

#[cfg(test)]
mod tests;
pub mod values;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::num::{NonZeroU16, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use self::values::{
    Address, EngineName, Health, Idle, Location, Name, PoolSize, Size, SizeLimit, SnapshotName, Text, Time,
    TimeLimit, Words,
};
use crate::abi::settings::Settings;
use crate::abi::units::{GIB, MIB};
use crate::os::failure::Failure;
use crate::store::{self, Store};

/// What a caller asks serve to run.
pub struct ServeOptions {
    pub models: ModelSource,
    /// Each key that is set here overrides the file's.
    pub overrides: Keys,
}

pub enum ModelSource {
    File(PathBuf),
    One(Box<ModelKeys>),
}

/// The file's top-level keys, before defaults are applied.
#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct Keys {
    pub listen: Option<Address>,
    pub idle: Option<Idle>,
    pub min_stay: Option<Time>,
    pub store: Option<Location>,
    pub host_memory: Option<Size>,
    pub max_queue: Option<NonZeroUsize>,
    pub max_wait: Option<TimeLimit>,
    pub max_body: Option<SizeLimit>,
    #[serde(default)]
    pub keep_models: bool,
    #[serde(default, alias = "models")]
    pub model: Vec<Spanned<ModelKeys>>,
}

/// The keys of one `[[model]]`, before defaults are applied.
#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct ModelKeys {
    pub name: Option<Name>,
    pub port: Option<NonZeroU16>,
    pub snapshot: Option<SnapshotName>,
    pub engine: Option<EngineName>,
    pub pool: Option<PoolSize>,
    pub health: Option<Health>,
    pub start_timeout: Option<TimeLimit>,
    pub log: Option<PathBuf>,
    pub command: Option<Words>,
    #[serde(default)]
    pub aliases: Vec<String>,
    #[serde(default)]
    pub env: BTreeMap<String, Spanned<Text>>,
    pub gpu_memory: Option<Size>,
    #[serde(default)]
    pub drop_cache: bool,
    pub idle: Option<Idle>,
    pub min_stay: Option<Time>,
}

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
    pub models: Vec<Model>,
}

#[derive(Debug)]
pub struct Model {
    pub name: String,
    pub aliases: Vec<String>,
    pub port: u16,
    /// The user gave no port, so a higher one may be used if `port` is taken.
    pub takes_any_port: bool,
    /// The command's words and the values in `env` may hold `{name}` and `{port}`.
    pub command: Vec<String>,
    pub snapshot: Option<String>,
    pub env: BTreeMap<String, String>,
    pub health: String,
    pub log: Option<PathBuf>,
    pub start_timeout: Duration,
    pub gpu_memory: Option<u64>,
    pub drop_cache: bool,
    pub idle: Option<Duration>,
    pub min_stay: Duration,
}

/// The offset in the file that an error is about, and its message.
type ConfigError = (Option<usize>, String);

impl Config {
    pub fn of(ServeOptions { models, mut overrides }: ServeOptions) -> anyhow::Result<Self> {
        let made = match models {
            ModelSource::File(path) => match std::fs::read(&path) {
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
                format!(":{}: {why}\n    {}", number + 1, text.lines().nth(number).unwrap_or_default().trim())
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
            max_queue: overrides.max_queue.or(file.max_queue).map_or(1024, usize::from),
            max_wait: overrides.max_wait.or(file.max_wait).map_or(Duration::from_secs(120), |time| time.0),
            max_body: overrides.max_body.or(file.max_body).map_or(32 * MIB, |size| size.0),
            keep_models: overrides.keep_models || file.keep_models,
            models: Vec::new(),
        };
        if config.host_memory.is_some() && config.store.is_none() {
            return Err((None, "host_memory needs a store to move images to; set `store`".to_owned()));
        }
        let idle = overrides.idle.or(file.idle).map_or(Some(Duration::from_secs(300)), |idle| idle.0);
        let min_stay = overrides.min_stay.or(file.min_stay).map_or(Duration::from_secs(5), |time| time.0);
        for keys in overrides.model.into_iter().chain(file.model) {
            let place = Some(keys.span().start);
            let model = config
                .model_of(keys.into_inner(), idle, min_stay)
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
    ) -> Result<Model, ConfigError> {
        let invalid = |why: String| (None, why);
        let name = keys.name.ok_or_else(|| invalid("this model needs a name".to_owned()))?.0;
        let words = keys.command.map_or(Vec::new(), |words| words.0);
        if words.is_empty() && keys.snapshot.is_none() {
            return Err(invalid(format!("{name} needs a command, a snapshot or both")));
        }
        if keys.snapshot.is_some() && self.store.is_none() {
            return Err(invalid(format!("the snapshot of {name} needs a store; set `store`")));
        }
        let takes_any_port = keys.port.is_none()
            && keys.snapshot.is_none()
            && words.iter().any(|word| word.contains("{port}"));
        let next_port = u16::try_from(usize::from(self.listen.port()) + 1 + self.models.len()).ok();
        let port =
            keys.port.map(u16::from).or(next_port.filter(|_| takes_any_port && self.listen.port() != 0));
        let port = port.ok_or_else(|| {
            invalid(format!("{name} needs the port that its server listens on, or {{port}} in its command"))
        })?;
        if port == self.listen.port() || self.models.iter().any(|other| other.port == port) {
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
            env,
            health: keys.health.map_or("/health".to_owned(), |path| path.0),
            log: keys.log,
            start_timeout: keys.start_timeout.map_or(Duration::from_secs(900), |time| time.0),
            drop_cache: keys.drop_cache,
            gpu_memory: keys.gpu_memory.map(|size| size.0),
            idle: keys.idle.map_or(idle, |idle| idle.0),
            min_stay: keys.min_stay.map_or(min_stay, |time| time.0),
            name,
        })
    }

    pub fn index_of(&self, name: &str) -> Option<usize> {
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
