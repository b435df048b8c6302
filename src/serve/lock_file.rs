//! Each model's lock file in the runtime directory. The lock stops a second serve from running the same model. The
//! text, `PORT SESSION`, tells the next serve which processes to adopt. Later releases may add words to it.

use std::fs::{File, TryLockError};
use std::io::{self, Cursor, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use parking_lot::Mutex;

use crate::abi::settings::Settings;
use crate::os::failure::refused;
use crate::os::runtime_dir;

pub struct LockFile {
    name: String,
    file: File,
    /// A new file at the same path, made if something deletes `file`. `renew` copies the text of `file` to it.
    replacement: Mutex<Option<File>>,
}

fn open_locked(name: &str, timeout: Duration, settings: &Settings) -> anyhow::Result<File> {
    let path = runtime_dir::prepare(settings)?.join(format!("serve-{}", name.replace('/', "%")));
    let file = File::options()
        .read(true)
        .write(true)
        .create(true)
        .mode(0o600)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
        .open(&path);
    let file = file.with_context(|| format!("cannot open {}", path.display()))?;
    // serve kills the processes that this file names, so no other user may control its text.
    let about = file.metadata()?;
    if about.uid() != runtime_dir::user_id() || !about.is_file() || about.nlink() > 1 {
        bail!(refused(format!(
            "{} is another user's; set CUWAKE_RUNTIME_DIR to a directory of yours",
            path.display()
        )));
    }
    let deadline = Instant::now() + timeout;
    while let Err(error) = file.try_lock() {
        if let TryLockError::Error(error) = error {
            return Err(error).with_context(|| format!("cannot lock {}", path.display()));
        }
        if Instant::now() >= deadline {
            bail!(refused(format!(
                "another cuwake serve has a model named {name}; stop it, or choose another name"
            )));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(file)
}

fn text_of(file: &File) -> io::Result<Vec<u8>> {
    let mut text = [0; 256];
    file.read_at(&mut text, 0).map(|length| text[..length].to_vec())
}

impl LockFile {
    pub fn acquire(name: &str, settings: &Settings) -> anyhow::Result<Self> {
        // Waits, because a killed serve, or a child that it had just forked, may hold the lock a moment longer.
        let file = open_locked(name, Duration::from_secs(3), settings)?;
        Ok(Self { name: name.to_owned(), file, replacement: Mutex::default() })
    }

    /// Creates the file again if it has been deleted, as a cleaner of temporary files may do.
    pub fn renew(&self, settings: &Settings) -> anyhow::Result<()> {
        let mut replacement = self.replacement.lock();
        if replacement.as_ref().unwrap_or(&self.file).metadata()?.nlink() == 0 {
            *replacement = Some(open_locked(&self.name, Duration::ZERO, settings)?);
        }
        let Some(copy) = &*replacement else { return Ok(()) };
        let text = text_of(&self.file)?;
        if text_of(copy)? != text {
            copy.write_all_at(&text, 0)?;
            copy.set_len(text.len() as u64)?;
        }
        Ok(())
    }

    /// Returns the port and the session id of the model's last launch.
    pub fn last_launch(&self) -> io::Result<Option<(u16, i32)>> {
        let parse = |text: &[u8]| {
            let mut words = str::from_utf8(text).ok()?.split_whitespace();
            Some((words.next()?.parse().ok()?, words.next()?.parse().ok().filter(|session| *session > 1)?))
        };
        Ok(parse(&text_of(&self.file)?))
    }

    /// Returns a function that records a launch. The child calls it between fork and exec, so that the launch is
    /// recorded even if serve is killed just then. The function does not allocate.
    pub fn recorder(&self, port: u16) -> io::Result<impl Fn() -> io::Result<()> + use<>> {
        self.file.set_len(0)?;
        let file = self.file.try_clone()?;
        Ok(move || {
            let mut line = Cursor::new([0; 32]);
            writeln!(line, "{port} {}", std::process::id())?;
            file.write_all_at(&line.get_ref()[..line.position() as usize], 0)
        })
    }

    pub fn clear(&self) {
        let _ = self.file.set_len(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A serve may adopt the models of an older one.
    #[test]
    fn the_first_release_s_record_still_reads() {
        let lock_file = LockFile {
            name: String::new(),
            file: tempfile::tempfile().unwrap(),
            replacement: Mutex::default(),
        };
        assert_eq!(lock_file.last_launch().unwrap(), None);
        lock_file.file.write_all_at(b"8001 4242\n", 0).unwrap();
        assert_eq!(lock_file.last_launch().unwrap(), Some((8001, 4242)));
        lock_file.recorder(9).unwrap()().unwrap();
        assert_eq!(lock_file.last_launch().unwrap(), Some((9, std::process::id() as i32)));
    }
}
