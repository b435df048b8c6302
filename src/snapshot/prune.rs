//! Keeps the automatic snapshots within their budget.

use super::key::PREFIX;
use crate::abi::units::{GIB, parse_size};
use crate::os::failure::Failure;
use crate::store::manifest::Manifest;
use crate::store::{BUDGET_VARIABLE, Store};

pub fn budget() -> anyhow::Result<u64> {
    let size = std::env::var(BUDGET_VARIABLE).ok().filter(|size| !size.trim().is_empty());
    let budget = size.map_or(Ok(100 * GIB), |size| parse_size(&size));
    Ok(budget.map_err(|why| Failure::Usage(format!("{BUDGET_VARIABLE}: {why}")))?)
}

/// Those whose names start so, newest first. One that cannot be read is left out.
pub fn automatic(store: &Store, start: &str) -> anyhow::Result<Vec<(String, Manifest)>> {
    let read = |name: String| Some((name.clone(), store.find(&name).ok()??));
    let mut all =
        Vec::from_iter(store.names()?.into_iter().filter(|name| name.starts_with(start)).filter_map(read));
    all.retain(|(_, manifest)| {
        manifest.snapshot.as_ref().is_some_and(|snapshot| snapshot.automatic.is_some())
    });
    all.sort_by(|(_, a), (_, b)| b.created.total_cmp(&a.created));
    Ok(all)
}

/// Removes the oldest until the rest fit. The newest always stays.
pub fn to_budget(store: &Store) -> anyhow::Result<()> {
    let (mut all, budget) = (automatic(store, PREFIX)?, budget()?);
    while all.len() > 1 && store.stored_bytes(&Vec::from_iter(all.iter().map(|(_, it)| it)))? > budget {
        let (name, _) = all.remove(all.len() - 1);
        store.remove(&name)?;
        store.owe_sweep()?;
        tracing::info!("removed {name}, to stay within {BUDGET_VARIABLE}");
    }
    store.sweep_if_owed()
}
