//! Starts NVML, and bounds its calls.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use super::driver;
use crate::abi::cuda::Uuid;
use crate::os::deadline;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("NVML is not installed")]
    NotInstalled,
    #[error("NVML has failed: {0}")]
    Failed(String),
    #[error("NVML does not answer")]
    NoAnswer,
}

pub struct Found {
    pub uuid: Uuid,
    pub model: String,
    pub index: u32,
    pub device: Device<'static>,
}

/// Runs `call` under a deadline. While an earlier call is still overdue no other starts, so they cannot pile up.
pub fn within<T: Send + 'static>(
    limit: Duration,
    call: impl FnOnce() -> Result<T, NvmlError> + Send + 'static,
) -> Result<T, Error> {
    static OVERDUE: Mutex<Weak<()>> = Mutex::new(Weak::new());
    if OVERDUE.lock().strong_count() > 0 {
        return Err(Error::NoAnswer);
    }
    let under_way = Arc::new(());
    let watch = Arc::downgrade(&under_way);
    match deadline::within(limit, move || (call(), drop(under_way)).0) {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(NvmlError::LibloadingError(error))) => {
            let error = anyhow::Error::from(error);
            Err(if driver::is_not_installed(&error) {
                Error::NotInstalled
            } else {
                Error::Failed(format!("{error:#}"))
            })
        }
        // What the toolkit's stub answers.
        Ok(Err(NvmlError::LibraryNotFound)) => Err(Error::NotInstalled),
        Ok(Err(error)) => Err(Error::Failed(error.to_string())),
        Err(error) if error.kind() != std::io::ErrorKind::TimedOut => Err(Error::Failed(error.to_string())),
        Err(_) => {
            *OVERDUE.lock() = watch;
            Err(Error::NoAnswer)
        }
    }
}

/// It stays open, which keeps a GPU without persistence mode ready for a restore. A failure is not kept.
pub fn library() -> Result<&'static Nvml, NvmlError> {
    static NVML: OnceCell<Nvml> = OnceCell::new();
    NVML.get_or_try_init(Nvml::init)
}

/// Those that answer, and how many do not.
pub fn devices() -> Result<(Vec<&'static Found>, usize), NvmlError> {
    static OPENED: Mutex<BTreeMap<u32, &'static Found>> = Mutex::new(BTreeMap::new());
    let (nvml, mut opened) = (library()?, OPENED.lock());
    let open = |index| {
        let device = nvml.device_by_index(index)?;
        let uuid = device.uuid()?.parse().map_err(|_| NvmlError::Unknown)?;
        Ok(Found { uuid, model: device.name()?, index, device })
    };
    let (count, mut failure) = (nvml.device_count()?, None);
    for index in (0..count).filter(|index| !opened.contains_key(index)).collect::<Vec<_>>() {
        match open(index) {
            Ok(found) => _ = opened.insert(index, Box::leak(Box::new(found))),
            Err(error) => failure = Some(error),
        }
    }
    match failure {
        Some(error) if opened.is_empty() => Err(error),
        _ => Ok((opened.values().copied().collect(), (count as usize).saturating_sub(opened.len()))),
    }
}

/// `None` where this GPU, this driver or this user does not get an answer of that kind at all.
pub fn if_offered<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    use NvmlError::*;
    match answer {
        Err(NotSupported | NoPermission | FunctionNotFound | FailedToLoadSymbol(_)) => Ok(None),
        answer => answer.map(Some),
    }
}
