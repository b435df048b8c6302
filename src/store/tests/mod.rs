use std::time::SystemTime;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use proptest::prelude::*;

use super::manifest::{Content, Extent, Images};
use super::*;

mod faults;

fn noise(seed: u8, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(&[seed]).finalize_xof().fill(&mut bytes);
    bytes
}

fn store_in(dir: &Path) -> Store {
    Store::open(dir.to_str().unwrap()).unwrap()
}

fn add_all(save: &Save, bytes: &[u8]) -> Manifest {
    let pieces: Vec<_> = bytes.chunks(CHUNK).collect();
    let chunks =
        in_parallel(&pieces, || Ok(Scratch::new()?), |scratch, piece| save.add(piece, scratch)).unwrap();
    let extents = vec![Extent { id: 0, content: Content { length: bytes.len() as u64, chunks } }];
    let (target, token) = ("model".to_owned(), "0".repeat(32));
    Manifest {
        created: 1.5,
        target,
        token,
        in_use: false,
        owners: Vec::new(),
        processes: vec![Images { extents, gpu: None }],
        snapshot: None,
    }
}

/// Returns the bytes that it wrote.
fn save(store: &Store, name: &str, bytes: &[u8]) -> u64 {
    let save = store.begin_save().unwrap();
    save.commit(name, &add_all(&save, bytes)).unwrap();
    save.written()
}

fn load(store: &Store, name: &str) -> anyhow::Result<Vec<u8>> {
    let (mut scratch, mut bytes) = (Scratch::new()?, Vec::new());
    for (hash, length) in store.manifest(name)?.images().flat_map(Content::pieces) {
        match hash {
            Some(hash) => {
                store.read(hash, length, &mut scratch).map(|()| bytes.extend_from_slice(&scratch.plain))?
            }
            None => bytes.resize(bytes.len() + length, 0),
        }
    }
    Ok(bytes)
}

fn chunk_files(dir: &Path) -> Vec<PathBuf> {
    let objects = Directory::new(dir.to_owned()).list("chunks").unwrap();
    objects.iter().map(|object| dir.join("chunks").join(&object.name)).collect()
}

fn failure<T>(result: anyhow::Result<T>) -> String {
    format!("{:#}", result.err().expect("it should fail"))
}

#[test]
fn zeros_take_nothing_text_shrinks_and_noise_is_kept_as_it_is() {
    let dir = tempfile::tempdir().unwrap();
    let store = store_in(&dir.path().join("new"));
    assert_eq!(save(&store, "zeros", &vec![0; 3 * CHUNK]), 0);
    assert!(save(&store, "text", &b"the same words ".repeat(CHUNK / 15)) < 1000);
    assert_eq!(save(&store, "meta/noise:1", &noise(1, CHUNK + 5)), CHUNK as u64 + 5);
    assert_eq!(store.names().unwrap(), ["meta/noise:1", "text", "zeros"]);
    for path in chunk_files(&dir.path().join("new")).iter().flat_map(|file| file.ancestors().take(4)) {
        assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
}

#[test]
fn equal_chunks_are_shared_and_stay_until_their_last_user_goes() {
    let dir = tempfile::tempdir().unwrap();
    let (store, first) = (store_in(dir.path()), noise(1, 3 * CHUNK));
    let mut second = first.clone();
    second[CHUNK] ^= 1;
    assert_eq!(
        [save(&store, "first", &first), save(&store, "second", &second)],
        [3 * CHUNK as u64, CHUNK as u64]
    );
    store.remove("first").unwrap();
    assert!(matches!(store.sweep().unwrap(), Swept::Freed(bytes) if bytes == CHUNK as u64));
    assert!(load(&store, "second").unwrap() == second);
}

#[test]
fn a_sweep_beside_a_save_is_put_off_and_done_when_the_save_ends() {
    let dir = tempfile::tempdir().unwrap();
    let (store, bytes) = (store_in(dir.path()), noise(1, 2 * CHUNK));
    save(&store, "old", &bytes);
    let running = store.begin_save().unwrap();
    let manifest = add_all(&running, &bytes[..CHUNK]);
    store.remove("old").unwrap();
    assert!(matches!(store.sweep().unwrap(), Swept::PutOff));
    running.commit("new", &manifest).unwrap();
    running.finish();
    assert_eq!(chunk_files(dir.path()).len(), 1);
    assert!(load(&store, "new").unwrap() == bytes[..CHUNK]);
}

#[test]
fn a_lease_from_another_host_counts_until_it_is_old() {
    let dir = tempfile::tempdir().unwrap();
    let store = store_in(dir.path());
    save(&store, "any", b"any");
    let lease = fs::File::create(dir.path().join("leases/save.elsewhere.1.1.0")).unwrap();
    assert!(matches!(store.sweep().unwrap(), Swept::PutOff));
    lease.set_modified(SystemTime::now() - std::time::Duration::from_secs(3600)).unwrap();
    assert!(matches!(store.sweep().unwrap(), Swept::Freed(0)));
}

#[test]
fn nothing_is_freed_while_a_manifest_cannot_be_read() {
    let dir = tempfile::tempdir().unwrap();
    let store = store_in(dir.path());
    save(&store, "newer", b"bytes");
    fs::write(dir.path().join("manifests/newer"), "cuwake-manifest 2 anything\nelse").unwrap();
    assert!(failure(store.sweep()).contains("upgrade cuwake"));
    assert_eq!(chunk_files(dir.path()).len(), 1);
}

#[test]
fn a_sweep_spares_what_it_does_not_know() {
    let dir = tempfile::tempdir().unwrap();
    let store = store_in(dir.path());
    save(&store, "model", b"bytes");
    fs::rename(dir.path().join("manifests/model"), dir.path().join("manifests/my copy")).unwrap();
    let strangers = ["leases/notes", "chunks/README"].map(|name| dir.path().join(name));
    strangers
        .iter()
        .for_each(|path| fs::File::create(path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap());
    assert!(matches!(store.sweep().unwrap(), Swept::Freed(0)));
    assert!(strangers.iter().all(|path| path.exists()));
}

#[test]
fn the_cache_serves_what_it_has_stays_within_its_limit_and_may_be_damaged() {
    let [dir, cache_dir] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let cached =
        || Store { cache: Some(Cache::new(cache_dir.path(), 3 * CHUNK as u64)), ..store_in(dir.path()) };
    let in_cache = || chunk_files(&cache_dir.path().join("cache"));
    let (large, small) = (noise(1, 5 * CHUNK), noise(2, 2 * CHUNK));
    save(&cached(), "large", &large);
    save(&store_in(dir.path()), "small", &small);
    assert_eq!(in_cache().len(), 3);
    in_cache().iter().for_each(|file| fs::write(file, vec![1; CHUNK]).unwrap());
    assert!(load(&cached(), "large").unwrap() == large);
    assert!(load(&cached(), "small").unwrap() == small);
    assert!(in_cache().len() <= 3);
    fs::remove_dir_all(dir.path().join("chunks")).unwrap();
    assert!(load(&cached(), "small").unwrap() == small);
    assert!(failure(load(&cached(), "large")).contains("is missing"));
}

#[test]
fn a_manifest_that_is_hostile_is_refused_whatever_its_checksum() {
    let sealed = |body: &str| format!("cuwake-manifest 1 {}\n{body}", blake3::hash(body.as_bytes()));
    let good = fs::read_to_string("tests/fixtures/store-v1/manifests/counter").unwrap();
    let good = good.split_once('\n').unwrap().1;
    Manifest::decode(sealed(good).as_bytes()).unwrap();
    for (old, new) in [
        ("\"name\":\"inventory.img\"", "\"name\":\"../inventory.img\""),
        ("\"length\":", "\"length\":9999999999"),
        ("\"runtime_dirs\":[\"", "\"runtime_dirs\":[\"/../"),
        ("\"descriptor\":", "\"descriptor\":1"),
        ("\"token\":\"", "\"token\":\"../"),
        ("\"root_pid\":", "\"root_pid\":-"),
        ("\"processes\":", &format!("\"processes\":{}", "[".repeat(100_000))),
    ] {
        assert!(good.contains(old), "{old}");
        assert!(
            failure(Manifest::decode(sealed(&good.replacen(old, new, 1)).as_bytes())).contains("malformed"),
            "{old}"
        );
    }
}

/// A chunk of zeros, one that zstd shrinks, and a short plain one.
fn first_format_image() -> Vec<u8> {
    [vec![0; CHUNK], b"0123456789abcdef".repeat(CHUNK / 16), noise(1, 300)].concat()
}

#[test]
fn the_first_format_reads_back_byte_for_byte() {
    assert!(
        load(&store_in(Path::new("tests/fixtures/store-v1")), "counter").unwrap() == first_format_image()
    );
}

fn contents() -> impl Strategy<Value = Vec<u8>> {
    let run =
        (0..3u8, prop_oneof![1..5000usize, Just(CHUNK), CHUNK / 2..CHUNK + 9]).prop_map(|(kind, length)| {
            match kind {
                0 => vec![0; length],
                1 => vec![7; length],
                _ => noise(length as u8, length),
            }
        });
    proptest::collection::vec(run, 1..4).prop_map(|runs| [vec![1], runs.concat()].concat())
}

proptest! {
    #![proptest_config(crate::abi::seeded(24))]

    #[test]
    fn any_damage_is_seen_and_the_next_save_mends_it(bytes in contents(), which: usize, place: usize, how in 0..4u8) {
        let dir = tempfile::tempdir().unwrap();
        let store = store_in(dir.path());
        save(&store, "model", &bytes);
        prop_assert!(load(&store, "model").unwrap() == bytes);

        let files = [chunk_files(dir.path()), vec![dir.path().join("manifests/model")]].concat();
        let file = &files[which % files.len()];
        let mut stored = fs::read(file).unwrap();
        let place = place % stored.len();
        match how {
            0 => stored[place] ^= 1,
            1 => stored.truncate(place),
            _ => stored.resize(CHUNK + 1, 0),
        }
        if how == 3 { fs::remove_file(file) } else { fs::write(file, stored) }.unwrap();
        // A zstd frame has bits that mean nothing.
        prop_assert!(load(&store, "model").map_or(true, |loaded| how == 0 && loaded == bytes));
        save(&store, "model", &bytes);
        prop_assert!(load(&store, "model").unwrap() == bytes);
    }
}
