//! A file in the runtime directory for each model. Its lock keeps a second serve off the model, and its text tells
//! the next one what to adopt: `PORT SESSION`, to which later releases may add words.

use std::fs::File;
use std::io::{self, Cursor, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};

use crate::cli::failure::refused;
use crate::cli::transaction::turn;
use crate::common::runtime_dir;
use crate::common::settings::Settings;

pub struct Claim(File);

impl Claim {
    pub fn take(name: &str, settings: &Settings) -> anyhow::Result<Self> {
        let path = runtime_dir::prepare(settings)?.join(format!("serve-{}", name.replace('/', "%")));
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW)
            .open(&path);
        let file = file.with_context(|| format!("cannot open {}", path.display()))?;
        // It names processes that we may end.
        if file.metadata()?.uid() != runtime_dir::user_id() {
            bail!(refused(format!(
                "{} is another user's; set CUWAKE_RUNTIME_DIR to a directory of yours",
                path.display()
            )));
        }
        // A serve that was killed, or a child that it had just forked, holds it a moment longer.
        if !turn::lock(&file, Instant::now() + Duration::from_secs(3)) {
            bail!(refused(format!(
                "another cuwake serve has a model named {name}; stop it, or choose another name"
            )));
        }
        Ok(Self(file))
    }

    /// The port and the session.
    pub fn last_launch(&self) -> Option<(u16, i32)> {
        let mut text = [0; 256];
        let length = self.0.read_at(&mut text, 0).ok()?;
        let mut words = str::from_utf8(&text[..length]).ok()?.split_whitespace();
        Some((words.next()?.parse().ok()?, words.next()?.parse().ok().filter(|session| *session > 1)?))
    }

    /// For the child to call between fork and exec, so that no launch goes unrecorded. It does not allocate.
    pub fn recorder(&self, port: u16) -> io::Result<impl Fn() -> io::Result<()> + use<>> {
        self.0.set_len(0)?;
        let file = self.0.try_clone()?;
        Ok(move || {
            let mut line = Cursor::new([0; 32]);
            writeln!(line, "{port} {}", std::process::id())?;
            file.write_all_at(&line.get_ref()[..line.position() as usize], 0)
        })
    }

    pub fn clear(&self) {
        let _ = self.0.set_len(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A serve may adopt the models of an older one.
    #[test]
    fn the_first_release_s_record_still_reads() {
        let claim = Claim(tempfile::tempfile().unwrap());
        assert_eq!(claim.last_launch(), None);
        claim.0.write_all_at(b"8001 4242\n", 0).unwrap();
        assert_eq!(claim.last_launch(), Some((8001, 4242)));
        claim.recorder(9).unwrap()().unwrap();
        assert_eq!(claim.last_launch(), Some((9, std::process::id() as i32)));
    }
}
