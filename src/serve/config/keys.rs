//! serve's settings as the file and the flags give them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;
use toml::Spanned;

use super::values::{
    Address, Count, EngineName, GpuIndex, Health, Idle, Key, List, Location, Name, Origin, PoolSize, Port,
    Priority, Size, SizeLimit, SnapshotName, Switch, Text, Time, TimeLimit, Url, Words,
};

/// What a caller asks serve to run.
#[derive(Clone)]
pub struct ServeOptions {
    pub models: ModelSource,
    /// Each key that is set here overrides the file's.
    pub overrides: Keys,
}

#[derive(Clone)]
pub enum ModelSource {
    File(PathBuf),
    One(Box<ModelKeys>),
}

/// The file's top-level keys, before defaults are applied.
#[derive(Clone, Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct Keys {
    pub listen: Option<Address>,
    pub idle: Option<Idle>,
    pub min_stay: Option<Time>,
    pub store: Option<Location>,
    pub host_memory: Option<Size>,
    pub max_queue: Option<Count>,
    pub max_wait: Option<TimeLimit>,
    pub max_body: Option<SizeLimit>,
    pub keep_models: Option<Switch>,
    pub auto_snapshot: Option<Switch>,
    pub health_timeout: Option<TimeLimit>,
    #[serde(alias = "api_key")]
    pub api_keys: Option<List<Key>>,
    #[serde(alias = "admin_key")]
    pub admin_keys: Option<List<Key>>,
    pub origins: Option<List<Origin>>,
    #[serde(default, alias = "models")]
    pub model: Vec<Spanned<ModelKeys>>,
}

/// The keys of one `[[model]]`, before defaults are applied.
#[derive(Clone, Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct ModelKeys {
    pub name: Option<Name>,
    pub port: Option<Port>,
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
    pub auto_snapshot: Option<Switch>,
    pub drop_cache: Option<Switch>,
    pub url: Option<Url>,
    pub gpus: Option<List<GpuIndex>>,
    pub gpu_count: Option<Count>,
    pub pinned: Option<Switch>,
    pub lazy: Option<Switch>,
    pub priority: Option<Priority>,
    pub idle: Option<Idle>,
    pub min_stay: Option<Time>,
}
