//! What others may leave in a store's directory, and a backend that fails.

use std::os::unix::fs::symlink;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::*;

fn make_pipe(path: &Path) {
    rustix::fs::mkfifoat(rustix::fs::CWD, path, 0o600.into()).unwrap();
}

#[test]
fn nothing_is_written_or_removed_through_a_link() {
    for folder in ["chunks", "manifests", "leases"] {
        let [dir, elsewhere] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (store, victim) = (store_in(dir.path()), elsewhere.path().join(".draft-of-another-program"));
        fs::write(&victim, "").unwrap();
        symlink(&elsewhere, dir.path().join(folder)).unwrap();
        let saved = store.begin_save().and_then(|save| {
            save.add(b"bytes", &mut Scratch::new()?)?;
            save.commit("model", &add_all(&save, b""))
        });
        assert!(failure(saved).contains("is a link"), "{folder}");
        assert!(failure(store.sweep()).contains("is a link"), "{folder}");
        assert!(victim.exists() && fs::read_dir(&elsewhere).unwrap().count() == 1, "{folder}");
    }
}

#[test]
fn a_save_replaces_a_chunk_that_is_not_its_own_plain_file() {
    let dir = tempfile::tempdir().unwrap();
    let (store, bytes, copy) = (store_in(dir.path()), noise(1, 500), dir.path().join("copy"));
    save(&store, "model", &bytes);
    let chunk = &chunk_files(dir.path())[0];

    fs::rename(chunk, &copy).unwrap();
    symlink(&copy, chunk).unwrap();
    assert_eq!(save(&store, "model", &bytes), 500);

    fs::remove_file(chunk).unwrap();
    make_pipe(chunk);
    assert!(failure(load(&store, "model")).contains("is damaged"));
    assert_eq!(save(&store, "model", &bytes), 500);

    // Only root can give a file away.
    if std::os::unix::fs::chown(chunk, Some(54321), None).is_ok() {
        assert_eq!(save(&store, "model", &bytes), 500);
    }
    fs::remove_file(copy).unwrap();
    assert!(load(&store, "model").unwrap() == bytes);
}

#[test]
fn a_manifest_that_is_out_of_reach_is_not_taken_for_absent() {
    type Change = fn(&Path);
    let changes: [(&str, Change); 3] = [
        ("manifests/model", |path| symlink("unmounted", path).unwrap()),
        ("manifests/model", make_pipe),
        ("manifests", |path| symlink("unmounted", path).unwrap()),
    ];
    for (name, change) in changes {
        let dir = tempfile::tempdir().unwrap();
        let store = store_in(dir.path());
        save(&store, "model", b"bytes");
        fs::rename(dir.path().join(name), dir.path().join("aside")).unwrap();
        change(&dir.path().join(name));
        assert!(failure(store.sweep()).contains(name));
        assert_eq!(chunk_files(dir.path()).len(), 1);
    }
}

#[test]
fn the_cache_evicts_only_chunks_and_does_not_wait_for_a_pipe() {
    let [dir, cache_dir] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let cached = |limit| Store { cache: Some(Cache::new(cache_dir.path(), limit)), ..store_in(dir.path()) };
    let bytes = noise(1, 500);
    save(&cached(500), "model", &bytes);
    let chunk = &chunk_files(&cache_dir.path().join("cache"))[0];
    fs::remove_file(chunk).unwrap();
    make_pipe(chunk);
    let stranger = cache_dir.path().join("cache/chunks/notes");
    fs::write(&stranger, "someone's").unwrap();
    assert!(load(&cached(1), "model").unwrap() == bytes);
    assert!(stranger.exists());
}

/// A directory that takes no change while `is_down` is set.
struct Unreliable {
    directory: Directory,
    is_down: Arc<AtomicBool>,
}

impl Backend for Unreliable {
    fn get(&self, key: &str, buffer: &mut Buffer) -> anyhow::Result<bool> {
        self.directory.get(key, buffer)
    }

    fn put(&self, key: &str, bytes: &[u8]) -> anyhow::Result<()> {
        ensure!(!self.is_down.load(Relaxed), "it is down");
        self.directory.put(key, bytes)
    }

    fn delete(&self, key: &str) -> anyhow::Result<()> {
        ensure!(!self.is_down.load(Relaxed), "it is down");
        self.directory.delete(key)
    }

    fn list(&self, folder: &str) -> anyhow::Result<Vec<Object>> {
        self.directory.list(folder)
    }
}

#[test]
fn a_lease_that_an_outage_left_behind_does_not_hold_up_its_own_process() {
    let (dir, is_down) = (tempfile::tempdir().unwrap(), Arc::new(AtomicBool::new(false)));
    let backend = Unreliable { directory: Directory::new(dir.path().to_owned()), is_down: is_down.clone() };
    let sweep = Lease::take(&backend, Purpose::Sweep).unwrap();
    let store = store_in(dir.path());
    assert!(failure(store.begin_save_within(Duration::ZERO)).contains("is freeing chunks"));
    is_down.store(true, Relaxed);
    drop(sweep);
    assert_eq!(backend.list(lease::FOLDER).unwrap().len(), 1);
    store.begin_save_within(Duration::ZERO).unwrap();
}

/// A directory whose every call waits while `mount` is held.
struct Hanging {
    directory: Directory,
    mount: Arc<parking_lot::RwLock<()>>,
}

impl Backend for Hanging {
    fn get(&self, key: &str, buffer: &mut Buffer) -> anyhow::Result<bool> {
        let _up = self.mount.read();
        self.directory.get(key, buffer)
    }

    fn put(&self, key: &str, bytes: &[u8]) -> anyhow::Result<()> {
        let _up = self.mount.read();
        self.directory.put(key, bytes)
    }

    fn delete(&self, key: &str) -> anyhow::Result<()> {
        let _up = self.mount.read();
        self.directory.delete(key)
    }

    fn list(&self, folder: &str) -> anyhow::Result<Vec<Object>> {
        let _up = self.mount.read();
        self.directory.list(folder)
    }
}

#[test]
fn a_mount_that_hangs_costs_one_deadline_and_works_again_when_it_is_back() {
    let (dir, mount) = (tempfile::tempdir().unwrap(), Arc::<parking_lot::RwLock<()>>::default());
    let bytes = noise(1, 500);
    save(&store_in(dir.path()), "model", &bytes);
    type Call = fn(&Store) -> anyhow::Result<()>;
    let calls: [Call; 4] = [
        |store| load(store, "model").map(drop),
        |store| store.begin_save().map(drop),
        |store| store.remove("other"),
        |store| store.names().map(drop),
    ];
    for call in calls {
        let hanging = Hanging { directory: Directory::new(dir.path().to_owned()), mount: mount.clone() };
        let backend = Box::new(Timed::with_limit(hanging, Duration::from_millis(50)));
        let (store, down) = (Store { backend, ..store_in(dir.path()) }, mount.write());
        assert!(failure(call(&store)).contains("gave no answer"));
        assert!(calls.iter().all(|later| failure(later(&store)).contains("has not returned")));
        drop(down);
        let loaded = (0..1000).find_map(|_| {
            std::thread::sleep(Duration::from_millis(10));
            load(&store, "model").ok()
        });
        assert!(loaded.unwrap() == bytes);
    }
}
