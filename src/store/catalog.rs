//! Lists, verifies and removes what a store holds.

use std::collections::HashMap;

use anyhow::{bail, ensure};
use serde::Serialize;

use super::liveness::Owner;
use super::manifest::{self, Content, Manifest};
use super::{Scratch, Store, in_parallel};
use crate::os::failure::refused;

const MAY_BE_DUMPED: &str =
    "its process has ended, but CRIU may have dumped it; remove it by name with --force if no dump needs it";

#[derive(Default, Serialize)]
pub struct Entry {
    pub name: String,
    /// `snapshot`, `parked`, `spare` (parked once, by a process that has it back or is dead) or `unreadable`.
    pub kind: &'static str,
    pub target: Option<String>,
    pub created: Option<f64>,
    /// These two leave out the zeros.
    pub gpu_bytes: u64,
    pub cpu_bytes: u64,
    /// Of its chunks, shared ones included.
    pub stored_bytes: u64,
    pub driver: Option<String>,
    gpus: Vec<String>,
    pub error: Option<String>,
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
            stored_bytes: store.stored_bytes(&[manifest])?,
            driver: host.map(|host| host.driver.clone()),
            gpus: host.iter().flat_map(|host| &host.gpus).map(|gpu| gpu.model.clone()).collect(),
            error: None,
        })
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

/// Each of `names`, or of all if there is none, with what is wrong with it.
pub fn verify(store: &Store, names: Vec<String>) -> anyhow::Result<Vec<(String, Vec<String>)>> {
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
    let verify = |name: String| {
        let flaws = check(&name).unwrap_or_else(|error| vec![format!("{error:#}")]);
        (name, flaws)
    };
    Ok(names.into_iter().map(verify).collect())
}

/// With `keep`, `names` are the starts of names. Returns those removed, whose chunks stay until the next sweep.
pub fn remove(
    store: &Store,
    names: Vec<String>,
    keep: Option<usize>,
    force: bool,
) -> anyhow::Result<Vec<String>> {
    let names = match keep {
        Some(keep) => all_but_newest(store, &names, keep, force)?,
        None => names,
    };
    let present = store.names()?;
    for name in &names {
        if !present.contains(name) {
            bail!(refused(format!(
                "there is no {name} in {}; `cuwake snapshot list` shows what is",
                store.location
            )));
        }
        if name.starts_with(manifest::STORED_PREFIX) && !force {
            check_is_spare(store, name)?;
        }
    }
    names.iter().try_for_each(|name| store.remove(name))?;
    Ok(names)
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
                && name.starts_with(manifest::STORED_PREFIX) == prefix.starts_with(manifest::STORED_PREFIX)
        };
        if prefixes.is_empty() { matches(&String::new()) } else { prefixes.iter().any(matches) }
    };
    let mut dated = Vec::new();
    for name in store.names()?.into_iter().filter(is_meant) {
        let Some(manifest) = store.find(&name)? else { continue };
        if force || !manifest.is_needed() {
            dated.push((manifest.created, name));
        } else if manifest.all_owners(Owner::has_ended) {
            tracing::info!("{name} is kept: {MAY_BE_DUMPED}");
        }
    }
    dated.sort_by(|a, b| b.0.total_cmp(&a.0));
    Ok(dated.into_iter().skip(keep).map(|(_, name)| name).collect())
}
