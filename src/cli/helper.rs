//! `cuwake helper`.

use super::output;
use crate::gpu::uploader;
use crate::ops::helper;
use crate::os::program;

pub fn helper() -> anyhow::Result<()> {
    let settings = program::settings()?;
    for gpu in uploader::visible_gpus()? {
        match helper::start(gpu, &settings)? {
            Ok(()) => output::remark(format_args!("helping restores onto {gpu}")),
            Err(error) => output::remark(format_args!("waiting to enter {gpu}: {error:#}")),
        }
    }
    loop {
        std::thread::park();
    }
}
