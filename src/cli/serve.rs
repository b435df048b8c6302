//! `cuwake serve`.

use std::path::PathBuf;

use clap::Args;

use super::{console, output};
use crate::serve::config::values::{
    Address, Count, EngineName, Health, Idle, List, Location, Name, Origin, PoolSize, Port, Size, SizeLimit,
    SnapshotName, Switch, Time, TimeLimit, Words,
};
use crate::serve::config::{Keys, ModelKeys, ModelSource, ServeOptions};

#[derive(Args)]
pub struct Arguments {
    /// A TOML file that lists the models. The flags below override its keys of the same name
    #[arg(required_unless_present = "name", conflicts_with = "ModelFlags")]
    config: Option<PathBuf>,
    /// Only read the file, and say what is wrong with it
    #[arg(long)]
    check: bool,
    /// Have the serve that runs with this file read it again
    #[arg(long, requires = "config", conflicts_with = "check")]
    reload: bool,
    #[command(flatten)]
    flags: ServeFlags,
    #[command(flatten, next_help_heading = "One model, in place of a file")]
    model: ModelFlags,
}

#[derive(Args)]
struct ServeFlags {
    /// A port on loopback, or ADDRESS:PORT [default: 8000]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<Address>,
    /// Park a model that has had no request for this long, or `never` [default: 5m]
    #[arg(long, value_name = "TIME")]
    idle: Option<Idle>,
    /// How long a model keeps the GPU before another may take it [default: 5s]
    #[arg(long, value_name = "TIME")]
    min_stay: Option<Time>,
    /// A directory or s3://BUCKET/PREFIX, for snapshots and images [env: CUWAKE_STORE]
    #[arg(long)]
    store: Option<Location>,
    /// Past this much in images, move parked ones to the store
    #[arg(long, value_name = "SIZE")]
    host_memory: Option<Size>,
    /// Requests that may wait for each model [default: 1024]
    #[arg(long, value_name = "COUNT")]
    max_queue: Option<Count>,
    /// How long a request may wait for its model [default: 2m]
    #[arg(long, value_name = "TIME")]
    max_wait: Option<TimeLimit>,
    /// The largest request [default: 32MiB]
    #[arg(long, value_name = "SIZE")]
    max_body: Option<SizeLimit>,
    /// Leave the models as they are at exit, for the next serve to adopt
    #[arg(long)]
    keep_models: bool,
    /// Start each model from a snapshot, which its first start saves
    #[arg(long)]
    auto_snapshot: bool,
    /// Start a model again once its health check has failed for this long [default: 15s]
    #[arg(long, value_name = "TIME")]
    health_timeout: Option<TimeLimit>,
    /// Web pages beyond loopback that may use serve, or `*`
    #[arg(long, value_name = "ORIGIN,...", value_delimiter = ',')]
    origins: Vec<Origin>,
}

#[derive(Args)]
struct ModelFlags {
    /// What requests call the model
    #[arg(long)]
    name: Option<Name>,
    /// Where its server listens on 127.0.0.1 [default: the one after --listen's]
    #[arg(long)]
    port: Option<Port>,
    /// Start it from this snapshot, and with the command only if that fails
    #[arg(long, value_name = "NAME")]
    snapshot: Option<SnapshotName>,
    /// direct, staged or off [default: CUWAKE_ENGINE, or else direct]
    #[arg(long)]
    engine: Option<EngineName>,
    /// Host memory to preallocate, which speeds up the first parking
    #[arg(long, value_name = "SIZE")]
    pool: Option<PoolSize>,
    /// The path that answers 200 once it is ready [default: /health]
    #[arg(long, value_name = "PATH")]
    health: Option<Health>,
    /// How long a start may take [default: 15m]
    #[arg(long, value_name = "TIME")]
    start_timeout: Option<TimeLimit>,
    /// Append its output to this file
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// Its server, in which {name} and {port} are filled in
    #[arg(last = true, value_name = "COMMAND")]
    words: Vec<String>,
}

impl From<ServeFlags> for Keys {
    fn from(flags: ServeFlags) -> Self {
        Self {
            listen: flags.listen,
            idle: flags.idle,
            min_stay: flags.min_stay,
            store: flags.store,
            host_memory: flags.host_memory,
            max_queue: flags.max_queue,
            max_wait: flags.max_wait,
            max_body: flags.max_body,
            keep_models: flags.keep_models.then_some(Switch(true)),
            auto_snapshot: flags.auto_snapshot.then_some(Switch(true)),
            health_timeout: flags.health_timeout,
            origins: Some(List(flags.origins)).filter(|list| !list.0.is_empty()),
            ..Self::default()
        }
    }
}

impl From<ModelFlags> for ModelKeys {
    fn from(flags: ModelFlags) -> Self {
        let ModelFlags { name, port, snapshot, engine, pool, health, start_timeout, log, words } = flags;
        let command = Some(Words(words));
        Self { name, port, snapshot, engine, pool, health, start_timeout, log, command, ..Self::default() }
    }
}

pub fn serve(Arguments { config, check, reload, flags, model }: Arguments) -> anyhow::Result<()> {
    let models = config.map_or_else(|| ModelSource::One(Box::new(model.into())), ModelSource::File);
    let options = ServeOptions { models, overrides: flags.into() };
    if check {
        let names = Vec::from_iter(crate::serve::check(options)?.models.into_iter().map(|model| model.name));
        output::line(format_args!("it reads well, and has {}", names.join(", ")))
    } else if reload {
        output::line(crate::serve::ask_to_reload(options)?)
    } else {
        console::without_blocking(|| crate::serve::serve(options))
    }
}
