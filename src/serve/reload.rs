//! Makes the table follow the file, at the start and at each reload. Only models that changed are touched.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use anyhow::ensure;
use parking_lot::Mutex;
use serde::Serialize;

use super::config::{Config, Model, ServeOptions};
use super::lock_file::LockFile;
use super::metrics::ServeMetrics;
use super::model_state::ModelState;
use super::model_table::ModelTable;
use super::placement;
use super::plan::{Eagerness, Job, Stage};
use crate::abi::settings::Settings;

pub struct Reloader {
    /// The lock lets one reload run at a time.
    pub options: Mutex<ServeOptions>,
    pub table: Arc<ModelTable>,
    pub metrics: Arc<ServeMetrics>,
    pub settings: Settings,
}

/// The names of the models that a reload has touched.
#[derive(Default, Serialize, serde::Deserialize)]
pub struct Changes {
    added: Vec<String>,
    removed: Vec<String>,
    restarted: Vec<String>,
    /// Without a new start.
    updated: Vec<String>,
}

impl fmt::Display for Changes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { added, removed, restarted, updated } = self;
        let all = [("added", added), ("removed", removed), ("restarting", restarted), ("updated", updated)];
        let parts = all.iter().filter(|(_, names)| !names.is_empty());
        match Vec::from_iter(parts.map(|(word, names)| format!("{word} {}", names.join(", ")))).join("; ") {
            text if text.is_empty() => f.write_str("reloaded: no model has changed"),
            text => write!(f, "reloaded: {text}"),
        }
    }
}

/// Reads the file, and checks it against this host.
pub fn read(options: ServeOptions) -> anyhow::Result<Config> {
    Config::of(options).and_then(|config| placement::check(&config.models).map(|()| config))
}

impl Reloader {
    /// After an error nothing has changed. Either outcome is logged.
    pub fn reload(&self) -> anyhow::Result<Changes> {
        let options = self.options.lock();
        let changes = read(options.clone()).and_then(|config| {
            let old = self.table.config();
            ensure!(
                (config.listen, &config.store) == (old.listen, &old.store),
                "`listen` and `store` change only when serve starts"
            );
            self.apply(Arc::new(config))
        });
        changes
            .inspect(|changes| tracing::info!("{changes}"))
            .inspect_err(|error| tracing::warn!("the reload has changed nothing: {error:#}"))
    }

    pub fn apply(&self, config: Arc<Config>) -> anyhow::Result<Changes> {
        let lock_file_of = |state: &ModelState| Some((state.model.name.clone(), state.lock_file.clone()?));
        let mut lock_files = BTreeMap::from_iter(self.table.states().iter().filter_map(lock_file_of));
        for Model { name, .. } in &config.models {
            if !lock_files.contains_key(name) {
                lock_files.insert(name.clone(), Arc::new(LockFile::acquire(name, &self.settings)?));
            }
        }

        let (mut states, mut changes) = (self.table.states(), Changes::default());
        let is_first = states.is_empty();
        for state in states.iter_mut().filter(|state| !state.is_removed) {
            if config.models.iter().all(|model| model.name != state.model.name) {
                changes.removed.push(state.model.name.clone());
                (state.is_removed, state.view.is_pinned) = (true, false);
                state
                    .waiting
                    .values_mut()
                    .for_each(|waiter| waiter.sender = tokio::sync::oneshot::channel().0);
                state.last_error = Some("a reload has removed it".to_owned());
                state.view.eagerness = Eagerness::Never;
                state.order(Job::End);
            }
        }
        for model in config.models.iter().cloned() {
            let (name, lock_file) = (model.name.clone(), lock_files[&model.name].clone());
            let Some(state) = states.iter_mut().find(|state| state.model.name == name) else {
                self.metrics.add_model(&name);
                let mut state = ModelState::new(model, lock_file);
                // `/ready` waits only for the models that serve began with.
                let eagerness = if is_first { Eagerness::Soon } else { Eagerness::WhenQuiet };
                state.view.eagerness = state.eagerness_unless_lazy(eagerness);
                states.push(state);
                changes.added.push(name);
                continue;
            };
            let (was_removed, goes_on) =
                (std::mem::take(&mut state.is_removed), model.starts_like(&state.model));
            // Its place in the file gives a model its first choice of port.
            let has_changed = Model { port: state.model.port, ..model.clone() } != *state.model;
            let starts_sooner =
                state.model.is_lazy && !model.is_lazy || model.is_pinned && !state.model.is_pinned;
            state.view.is_pinned |= was_removed && model.is_pinned;
            state.lock_file = Some(lock_file);
            state.follow(model);
            if was_removed || !goes_on {
                restart(state);
                if was_removed { &mut changes.added } else { &mut changes.restarted }.push(name);
            } else if has_changed {
                let eagerness = if starts_sooner { Eagerness::WhenQuiet } else { state.view.eagerness };
                state.view.eagerness = state.eagerness_unless_lazy(eagerness);
                changes.updated.push(name);
            }
        }
        self.table.set_config(config);
        self.table.notify_supervisor();
        Ok(changes)
    }
}

/// Its earlier failures may have been the old settings'.
fn restart(state: &mut ModelState) {
    state.order(Job::End);
    (state.crashes, state.last_error) = (0, None);
    (state.view.load_after, state.view.displace_after) = (Instant::now(), Instant::now());
    state.view.eagerness = state.eagerness_unless_lazy(Eagerness::WhenQuiet);
    if state.view.stage == Stage::Down {
        (state.placement, state.view.uses_gpu) = (None, state.model.may_use_gpus());
    }
}
