//! What an operator can do to a model, and see of them all.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant, SystemTime};

use serde_json::{Value, json};

use super::model_state::ModelState;
use super::model_table::{ModelTable, RequestKind, Wait, unavailable};
use super::plan::{Eagerness, Job, Stage};
use super::rejection::Rejection;
use crate::gpu::{self, Gpu, Gpus};

const POLL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub enum Action {
    Load,
    Park,
    Stop,
    Pin,
    Unpin,
}

impl Action {
    pub const ALL: [(Self, &str); 5] = [
        (Self::Load, "load"),
        (Self::Park, "park"),
        (Self::Stop, "stop"),
        (Self::Pin, "pin"),
        (Self::Unpin, "unpin"),
    ];

    /// Returns once it is done, or has taken `max_wait`.
    pub async fn apply(self, table: &Arc<ModelTable>, model: usize) -> Result<Value, Rejection> {
        table.states()[model].view.displace_after = Instant::now();
        match self {
            Self::Load | Self::Pin => {
                table.states()[model].view.is_pinned |= matches!(self, Self::Pin);
                table.admit(model, RequestKind::Normal, 0, &mut Wait::default()).await?;
            }
            Self::Unpin => table.states()[model].view.is_pinned = false,
            Self::Park => order(table, model, Job::Checkpoint).await?,
            Self::Stop => order(table, model, Job::End).await?,
        }
        Ok(describe(&table.states()[model]))
    }
}

async fn order(table: &ModelTable, model: usize, job: Job) -> Result<(), Rejection> {
    let max_wait = table.config().max_wait;
    let (began, failures) = {
        let state = &mut table.states()[model];
        let obstacle = match job {
            _ if state.view.is_pinned => Some("is pinned; unpin it first"),
            _ if state.model.url.is_some() => Some("is not run by serve"),
            Job::Checkpoint if !state.view.uses_gpu => Some("uses no GPU"),
            _ => None,
        };
        if let Some(obstacle) = obstacle {
            return Err(Rejection::conflict(format!("{} {obstacle}", state.model.name)));
        }
        if job == Job::End {
            (state.view.eagerness, state.crashes) = (Eagerness::Never, 0);
            state.instance.iter().for_each(|instance| instance.is_told_to_stop.store(true, SeqCst));
        }
        state.order(job);
        (Instant::now(), state.failed_unloads)
    };
    table.notify_supervisor();
    loop {
        match &table.states()[model] {
            state if state.failed_unloads > failures => {
                return Err(unavailable(state, "could not be parked"));
            }
            state if state.view.order.is_none() => return Ok(()),
            state if began.elapsed() > max_wait => return Err(unavailable(state, "is still to do that")),
            _ => {}
        }
        tokio::time::sleep(POLL).await;
    }
}

fn describe(state: &ModelState) -> Value {
    json!({
        "name": state.model.name,
        "state": state.view.stage.word(),
        "pid": state.instance.as_ref().filter(|it| !it.is_external()).map(|instance| instance.session),
        "in_flight": state.view.in_flight,
        "waiting": state.waiting.len(),
        "error": state.last_error,
        "pinned": state.view.is_pinned,
        "priority": state.view.priority,
    })
}

/// serve is ready once every model's first start has ended, and one is up or would start on request.
pub fn health(table: &ModelTable) -> Value {
    let states = table.states();
    let models = || states.iter().filter(|state| !state.is_removed);
    let can_answer = |state: &ModelState| state.view.stage.is_up() || state.crashes == 0;
    let is_ready = models().all(|state| state.view.eagerness != Eagerness::Soon) && models().any(can_answer);
    json!({ "ready": is_ready, "models": Vec::from_iter(models().map(describe)) })
}

/// `health`, with each GPU's memory and the recent jobs. It asks NVML, so it may block.
pub fn status(table: &ModelTable) -> Value {
    let gpus = Gpus::through_nvml(gpu::BRIEFLY).unwrap_or_default();
    let members_of =
        |state: &ModelState| Some((state.model.name.clone(), state.instance.as_ref()?.members()));
    let running = Vec::from_iter(
        table.states().iter().filter(|it| it.view.stage != Stage::Down).filter_map(members_of),
    );
    let describe = |gpu: &Gpu| {
        let (memory, holders) = (gpu.memory().ok(), gpu.processes().unwrap_or_default().holders);
        let models = running.iter().filter_map(|(name, members)| {
            let own = holders.iter().filter(|(pid, _)| members.iter().any(|member| member.pid == *pid));
            let bytes: u64 = own.map(|(_, bytes)| bytes).sum();
            (bytes > 0).then(|| json!({ "name": name, "bytes": bytes }))
        });
        json!({
            "index": gpu.index,
            "name": gpu.model,
            "used_bytes": memory.as_ref().map(|memory| memory.used),
            "total_bytes": memory.map(|memory| memory.used + memory.free),
            "models": Vec::from_iter(models),
        })
    };
    let mut status = health(table);
    status["gpus"] = gpus.all().iter().map(describe).collect();
    status["jobs"] = json!(table.history());
    status["now"] = json!(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64());
    status
}
