//! `cuwake snapshot list`, `verify` and `remove`.

use std::collections::HashMap;
use std::time::SystemTime;

use anyhow::{bail, ensure};
use serde::Serialize;
use serde_json::json;

use super::Remove;
use crate::cli::failure::refused;
use crate::cli::store::liveness::Owner;
use crate::cli::store::manifest::{Content, Manifest};
use crate::cli::store::{Scratch, Store, Swept, in_parallel};
use crate::cli::{output, parking};
use crate::common::units::Bytes;

const MAY_BE_DUMPED: &str =
    "its process has ended, but CRIU may have dumped it; remove it by name with --force if no dump needs it";

#[derive(Default, Serialize)]
pub struct Entry {
    pub name: String,
    /// `snapshot`, `parked`, `spare` (parked once, by a process that has it back or is dead) or `unreadable`.
    pub kind: &'static str,
    pub target: Option<String>,
    created: Option<f64>,
    /// These two leave out the zeros.
    pub gpu_bytes: u64,
    pub cpu_bytes: u64,
    /// Of its chunks, shared ones included.
    pub stored_bytes: u64,
    driver: Option<String>,
    gpus: Vec<String>,
    error: Option<String>,
}

impl Entry {
    pub fn of(name: &str, manifest: &Manifest, store: &Store) -> anyhow::Result<Self> {
        let host = manifest.snapshot.as_ref().map(|snapshot| &snapshot.host);
        Ok(Self {
            name: name.to_owned(),
            kind: match (host, manifest.is_needed()) {
                (Some(_), _) => "snapshot",
                (None, true) => "parked",
                (None, false) => "spare",
            },
            target: Some(manifest.target.clone()),
            created: Some(manifest.created),
            gpu_bytes: manifest.images().map(Content::data_bytes).sum(),
            cpu_bytes: manifest.files().map(Content::data_bytes).sum(),
            stored_bytes: store.stored_bytes(manifest)?,
            driver: host.map(|host| host.driver.clone()),
            gpus: host.iter().flat_map(|host| &host.gpus).map(|gpu| gpu.model.clone()).collect(),
            error: None,
        })
    }

    fn row(&self) -> Vec<String> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let age = self.created.map(|created| {
            let seconds = (now - created) as u64;
            let (unit, name) = [(86_400, 'd'), (3600, 'h'), (60, 'm')]
                .into_iter()
                .find(|(unit, _)| seconds >= *unit)
                .unwrap_or((1, 's'));
            format!("{}{name}", seconds / unit)
        });
        let words = [Some(self.name.clone()), Some(self.kind.to_owned()), self.target.clone(), age];
        let sizes = [self.gpu_bytes, self.cpu_bytes, self.stored_bytes]
            .map(|bytes| self.created.map(|_| Bytes(bytes).to_string()));
        let cells = words.into_iter().chain(sizes).chain([self.driver.clone()]);
        cells.map(|cell| cell.map_or("-".to_owned(), |text| text.replace(char::is_control, "?"))).collect()
    }
}

pub fn entries(store: &Store) -> anyhow::Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for name in store.names()? {
        match store.find(&name) {
            Ok(found) => {
                entries.extend(found.map(|manifest| Entry::of(&name, &manifest, store)).transpose()?)
            }
            Err(error) => entries.push(Entry {
                name,
                kind: "unreadable",
                error: Some(format!("{error:#}")),
                ..Entry::default()
            }),
        }
    }
    Ok(entries)
}

pub fn list(store: &Store, json: bool) -> anyhow::Result<()> {
    let entries = entries(store)?;
    if json {
        return output::json(&json!({ "store": store.location, "snapshots": entries }));
    } else if entries.is_empty() {
        return output::line(format_args!(
            "{} holds nothing; `cuwake snapshot save` adds to it",
            store.location
        ));
    }
    let header = ["NAME", "KIND", "TARGET", "AGE", "GPU DATA", "CPU DATA", "STORED", "DRIVER"]
        .map(String::from)
        .to_vec();
    let rows: Vec<_> = [header].into_iter().chain(entries.iter().map(Entry::row)).collect();
    entries.iter().filter_map(|entry| entry.error.as_ref()).for_each(output::remark);
    output::line(output::table(&rows, &[3, 4, 5, 6]))
}

pub fn verify(store: &Store, names: Vec<String>, json: bool) -> anyhow::Result<()> {
    ensure!(
        store.exists()?,
        "there is no store at {}; check the path, and that it is mounted",
        store.location
    );
    let names = if names.is_empty() { store.names()? } else { names };
    // A chunk that several share is read once.
    let mut verdicts = HashMap::new();
    let mut check = |name: &str| {
        let manifest = store.manifest(name)?;
        let mut chunks: Vec<_> = manifest.chunks().collect();
        chunks.retain(|chunk| !verdicts.contains_key(chunk) && verdicts.insert(*chunk, None).is_none());
        let read = in_parallel(
            &chunks,
            || Ok(Scratch::new()?),
            |scratch, (hash, length)| store.flaw_in(*hash, *length, scratch),
        );
        let flaws = read.inspect_err(|_| chunks.iter().for_each(|chunk| _ = verdicts.remove(chunk)))?;
        verdicts.extend(chunks.into_iter().zip(flaws));
        let mut flaws: Vec<String> = manifest.chunks().filter_map(|chunk| verdicts[&chunk].clone()).collect();
        flaws.sort();
        flaws.dedup();
        anyhow::Ok(flaws)
    };
    let results: Vec<_> = names
        .iter()
        .map(|name| (name, check(name).unwrap_or_else(|error| vec![format!("{error:#}")])))
        .collect();
    if json {
        let results: Vec<_> =
            results.iter().map(|(name, flaws)| json!({ "name": name, "errors": flaws })).collect();
        output::json(&json!({ "store": store.location, "snapshots": results }))?;
    }
    for (name, flaws) in results.iter().filter(|_| !json) {
        flaws.iter().take(10).for_each(|flaw| output::remark(format_args!("{name}: {flaw}")));
        output::line(format_args!("{name} is {}", if flaws.is_empty() { "whole" } else { "not whole" }))?;
    }
    let broken = results.iter().filter(|(_, flaws)| !flaws.is_empty()).count();
    ensure!(
        broken == 0,
        "{broken} of {} failed the check; saving the same data again mends a chunk",
        results.len()
    );
    Ok(())
}

pub(super) fn remove(store: &Store, arguments: &Remove, json: bool) -> anyhow::Result<()> {
    let names = match arguments.keep {
        Some(keep) => all_but_newest(store, &arguments.names, keep, arguments.force)?,
        None => arguments.names.clone(),
    };
    let present = store.names()?;
    for name in &names {
        if !present.contains(name) {
            bail!(refused(format!(
                "there is no {name} in {}; `cuwake snapshot list` shows what is",
                store.location
            )));
        }
        if name.starts_with(parking::PREFIX) && !arguments.force {
            check_is_spare(store, name)?;
        }
    }
    names.iter().try_for_each(|name| store.remove(name))?;
    if !json {
        names.iter().try_for_each(|name| output::line(format_args!("removed {name}")))?;
    }
    let freed = match store.sweep()? {
        Swept::Freed(bytes) => Some(bytes),
        Swept::PutOff => None,
    };
    match freed {
        _ if json => {
            output::json(&json!({ "store": store.location, "removed": names, "freed_bytes": freed }))
        }
        Some(bytes) => output::line(format_args!("freed {}", Bytes(bytes))),
        None => output::line("a save is running, and will free the unused chunks when it ends"),
    }
}

fn check_is_spare(store: &Store, name: &str) -> anyhow::Result<()> {
    let advice = match store.find(name) {
        Ok(Some(manifest)) if manifest.is_needed() && manifest.all_owners(Owner::has_ended) => {
            MAY_BE_DUMPED.to_owned()
        }
        Ok(Some(manifest)) if manifest.is_needed() => {
            "restore that process, or use --force if it is gone".to_owned()
        }
        Ok(_) => return Ok(()),
        Err(error) => format!("{error:#}; use --force if that process is gone"),
    };
    bail!(refused(format!("{name} may be the only copy of a process's image; {advice}")))
}

/// Parked images count only if a prefix asks for them.
fn all_but_newest(
    store: &Store,
    prefixes: &[String],
    keep: usize,
    force: bool,
) -> anyhow::Result<Vec<String>> {
    let is_meant = |name: &String| {
        let matches = |prefix: &String| {
            name.starts_with(prefix)
                && name.starts_with(parking::PREFIX) == prefix.starts_with(parking::PREFIX)
        };
        if prefixes.is_empty() { matches(&String::new()) } else { prefixes.iter().any(matches) }
    };
    let mut dated = Vec::new();
    for name in store.names()?.into_iter().filter(is_meant) {
        let Some(manifest) = store.find(&name)? else { continue };
        if force || !manifest.is_needed() {
            dated.push((manifest.created, name));
        } else if manifest.all_owners(Owner::has_ended) {
            output::remark(format_args!("{name} is kept: {MAY_BE_DUMPED}"));
        }
    }
    dated.sort_by(|a, b| b.0.total_cmp(&a.0));
    Ok(dated.into_iter().skip(keep).map(|(_, name)| name).collect())
}
