//! Has an idle server turn its cache into zeros, so that a checkpoint need not move it.

use std::time::Duration;

use anyhow::{anyhow, bail};
use tracing::info_span;

use super::cycle;
use super::options::Options;
use super::transaction::ProcessLocks;
use crate::abi::cuda::State;
use crate::abi::protocol::{CacheAnswer, Reply, Request};
use crate::abi::settings::Settings;
use crate::os::failure::refused;
use crate::target::{Member, PROMPTLY};

/// Does nothing if the target is not running, since its cache has left already.
pub fn drop_cache(label: &str, options: Options, settings: &Settings) -> anyhow::Result<()> {
    cycle::on_targets(&[label], options, settings, |targets| {
        let (_span, _locks) =
            (info_span!("drop the cache").entered(), ProcessLocks::take(&targets[0], options)?);
        let members = &targets[0].members;
        if members.iter().filter_map(Member::page).any(|page| page.state() != State::Running) {
            return Ok(());
        }
        let mut has_dropped = false;
        for member in members {
            match ask(member, options.lock_timeout)? {
                CacheAnswer::Dropped => has_dropped = true,
                CacheAnswer::NoListener => {}
                CacheAnswer::Busy => bail!(refused(format!(
                    "{member} is using its cache; let its requests end, or do without dropping it"
                ))),
                CacheAnswer::Failed => bail!("{member} could not drop its cache; its own output says why"),
            }
        }
        if !has_dropped {
            bail!(refused(format!(
                "{label} has no way to drop its cache.\n  For vLLM, install cuwake's wheel in its environment, and \
                 start it again."
            )));
        }
        Ok(())
    })
}

fn ask(member: &Member, patience: Duration) -> anyhow::Result<CacheAnswer> {
    let Some(mut connection) = member.connect() else { return Ok(CacheAnswer::NoListener) };
    let request = Request::DropCache { wait_ms: patience.as_millis().try_into().unwrap_or(u32::MAX) };
    match connection.call(&request, patience + PROMPTLY, || member.is_alive()) {
        Ok(Reply::Cache(answer)) => Ok(answer),
        Ok(_) => Ok(CacheAnswer::NoListener),
        Err(error) => Err(anyhow!("{member} does not answer: {error}")),
    }
}
