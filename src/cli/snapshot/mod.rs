//! `cuwake snapshot`: a whole process tree in a store. CRIU has the CPU's side, and the GPU's images are parked
//! while it dumps, so that it does not copy them too.

pub mod catalogue;
mod connections;
pub mod criu;
mod files;
mod host;
pub mod io_uring;
mod links;
pub mod reaper;
mod save;
pub mod session;
pub mod shared_memory;
mod sockets;
mod start;
mod tcp_image;

use std::ffi::OsString;

use clap::{Args, Subcommand};

pub use self::start::wait;
use super::args::{Arrival, Options};
use super::store::Store;
use super::store::manifest::parse_name;

#[derive(Args)]
pub struct Arguments {
    /// A directory or s3://BUCKET/PREFIX [env: CUWAKE_STORE]
    #[arg(long, global = true)]
    store: Option<String>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Save a target, which then carries on
    Save(Save),
    /// Start a snapshot, and wait until it exits
    Start(Start),
    /// Show what the store holds
    List,
    /// Read every byte of some snapshots, or of all, and check it
    Verify {
        #[arg(value_parser = parse_name)]
        names: Vec<String>,
    },
    /// Remove snapshots, and free the chunks that nothing else uses
    Remove(Remove),
}

#[derive(Args)]
struct Save {
    /// A name or a pid
    target: String,
    /// The snapshot's name. It replaces an older one of that name
    #[arg(value_parser = parse_name)]
    name: String,
    /// End the target once the snapshot is safe
    #[arg(long)]
    end: bool,
    #[command(flatten)]
    options: Options,
}

#[derive(Args)]
struct Start {
    #[arg(value_parser = parse_name)]
    name: String,
    /// A name for the target, in place of the one that it was saved with
    #[arg(long = "name", value_name = "NAME", value_parser = crate::common::settings::parse_name)]
    target_name: Option<String>,
    /// Return once it runs
    #[arg(long, conflicts_with = "or")]
    detach: bool,
    #[command(flatten)]
    arrival: Arrival,
    #[command(flatten)]
    options: Options,
    /// If it cannot be started, run this under the shim instead. It takes the rest of the line
    #[arg(long, value_name = "COMMAND", num_args = 1.., allow_hyphen_values = true)]
    or: Vec<OsString>,
}

#[derive(Args)]
struct Remove {
    /// With --keep, the starts of names
    #[arg(value_parser = parse_name, required_unless_present = "keep")]
    names: Vec<String>,
    /// Remove all but the newest N
    #[arg(long, value_name = "N")]
    keep: Option<usize>,
    /// Also a parked image that is in use, which loses its process if that still lives
    #[arg(long)]
    force: bool,
}

pub fn snapshot(Arguments { store, json, action }: Arguments) -> anyhow::Result<()> {
    let store = Store::chosen(store.as_deref())?;
    match action {
        Action::Save(arguments) => save::save(&store, &arguments, json),
        Action::Start(arguments) => start::start(store, arguments, json),
        Action::List => catalogue::list(&store, json),
        Action::Verify { names } => catalogue::verify(&store, names, json),
        Action::Remove(arguments) => catalogue::remove(&store, &arguments, json),
    }
}
