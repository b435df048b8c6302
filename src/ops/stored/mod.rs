//! Moves a checkpointed target's images to a store, and back into its memory.
//!
//! A shim frees its images only after the manifest is durable, and gives them to the driver only after every piece
//! is back, each checked against its hash. So whichever step fails, one whole copy is left.

mod connection;
mod preload;
mod read_ahead;

use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use parking_lot::Mutex;
use serde::Serialize;
use tracing::info_span;

pub use self::connection::{ImageConnection, pieces_of};
pub use self::preload::{Preload, Preloaded};
pub use self::read_ahead::ReadAhead;
use super::options::Force;
use crate::abi::cuda::State;
use crate::abi::page::{Field, Text};
use crate::abi::protocol::{BLOCK_CACHE, Piece, StoredPlace};
use crate::abi::units::Bytes;
use crate::os::failure::refused;
use crate::store::liveness::Owner;
use crate::store::manifest::{self, Content, Extent, Images, Manifest, STORED_PREFIX};
use crate::store::{Hash, Save, Scratch, Store, in_parallel, worker_count};
use crate::target::Member;
use crate::target::stats::measure_pool;

/// What a checkpoint has put in a store.
#[derive(Serialize)]
pub struct Stored {
    pub store: String,
    pub name: String,
    /// Of new chunks.
    pub written_bytes: u64,
    pub seconds: f64,
}

pub fn is_stored(member: &Member) -> bool {
    member.field(Field::Stored) != 0
}

/// True if nothing of it is on a GPU and no restore has begun, going by the status page alone.
pub fn is_off_gpu(member: &Member) -> bool {
    !member.may_have_context()
        || member
            .page()
            .filter(|_| !member.keeps_context())
            .is_some_and(|page| page.state() == State::Checkpointed && page.get(Field::AwaitsImage) == 0)
}

/// The store and the manifest that it was last stored in.
pub fn place_of(member: &Member) -> Option<(String, String)> {
    let page = member.page()?;
    page.text(Text::Store).zip(page.text(Text::Manifest))
}

/// Refuses a member whose images could not be reached.
pub fn check_members<'a>(members: impl IntoIterator<Item = &'a Member>) -> anyhow::Result<()> {
    for member in members.into_iter().filter(|member| member.may_have_context()) {
        if !member.is_staged() || member.socket.is_none() {
            bail!(refused(format!(
                "cuwake cannot reach the image of {member}: {}",
                member.notes().join("; ")
            )));
        }
    }
    Ok(())
}

/// For members that are checkpointed, whose locks the caller holds. Returns the manifest's name, and the manifest.
pub fn save_and_release(
    label: &str,
    members: &[Member],
    store: &Store,
    save: &Save,
) -> anyhow::Result<(String, Manifest)> {
    let holders: Vec<_> = members.iter().filter(|member| member.may_have_context()).collect();
    let saved = holders.iter().map(|member| save_images(member, save).with_context(|| member.to_string()));
    let (checkpoints, processes): (Vec<_>, Vec<_>) = saved.collect::<anyhow::Result<_>>()?;
    let (name, manifest) = commit(label, &holders, processes, store, save)?;

    for ((member, checkpoint), process) in holders.iter().zip(checkpoints).zip(0..) {
        let (earlier, token) = (place_of(member), token_of(&manifest)?);
        let place =
            StoredPlace { checkpoint, token, process, store: store.location.clone(), manifest: name.clone() };
        ImageConnection::to(member)?.release(place).with_context(|| member.to_string())?;
        remove_if_spare(earlier, store);
    }
    Ok((name, manifest))
}

/// Writes the manifest of these members' images, and returns it with its name.
pub fn commit(
    label: &str,
    holders: &[&Member],
    processes: Vec<Images>,
    store: &Store,
    save: &Save,
) -> anyhow::Result<(String, Manifest)> {
    ensure!(
        store.location.len() <= Text::Store.capacity() && !store.location.contains(char::is_control),
        "the store's name is too long or has control characters"
    );
    let created = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    let token = manifest::new_token()?;
    let name = format!("{STORED_PREFIX}{token}");
    let owner = |member: &&Member| Owner::of(member.process.as_ref()?.pid, store.is_local());
    let owners: Option<_> = holders.iter().map(owner).collect();
    let (target, owners) = (label.to_owned(), owners.unwrap_or_default());
    let manifest = Manifest { created, target, token, in_use: true, owners, processes, snapshot: None };
    save.commit(&name, &manifest).map(|()| (name, manifest))
}

/// For a process's `earlier` place, which was kept so that a later save could share its chunks.
pub fn remove_if_spare(earlier: Option<(String, String)>, store: &Store) {
    if let Some((_, name)) =
        earlier.filter(|(location, name)| *location == store.location && name.starts_with(STORED_PREFIX))
        && store.find(&name).is_ok_and(|found| found.is_some_and(|earlier| !earlier.in_use))
    {
        let _ = store.remove(&name).and_then(|()| store.owe_sweep());
    }
}

pub fn token_of(manifest: &Manifest) -> anyhow::Result<[u8; 16]> {
    manifest::token_bytes(&manifest.token).context("the manifest's token is malformed")
}

/// Returns the checkpoint's number too.
fn save_images(member: &Member, save: &Save) -> anyhow::Result<(u64, Images)> {
    let (checkpoint, extents) = ImageConnection::to(member)?.extents()?;
    let mut saved = Vec::new();
    for extent in extents {
        let chunks = save_pieces(member, &pieces_of(&extent), save)?;
        saved.push(Extent { id: extent.id, content: Content { length: extent.length, chunks } });
    }
    let gpus = member.page().map(|page| page.gpus()).filter(|gpus| gpus.len() == 1);
    Ok((checkpoint, Images { extents: saved, gpu: gpus.map(|gpus| gpus[0].to_string()) }))
}

pub fn save_pieces(
    member: &Member,
    pieces: &[(Piece, usize)],
    save: &Save,
) -> anyhow::Result<Vec<Option<Hash>>> {
    let start = || Ok((ImageConnection::to(member)?, Scratch::new()?));
    in_parallel(pieces, start, |(connection, scratch), piece| {
        connection.read(*piece)?.map_or(Ok(None), |bytes| save.add(bytes, scratch))
    })
}

/// For a member that is stored: its store, and its manifest's name and content.
pub fn manifest_of(member: &Member) -> anyhow::Result<(Store, String, Manifest)> {
    let (location, name) =
        place_of(member).with_context(|| format!("{member} does not say where its image is"))?;
    let store = Store::chosen(Some(&location))?;
    let manifest = store.manifest(&name)?;
    ensure!(has_token(member, &manifest), "{name} in {location} holds another process's image");
    Ok((store, name, manifest))
}

/// Does nothing for members that are not stored. The caller must hold their locks.
pub fn fetch(members: &[Member], force: Option<Force>) -> anyhow::Result<()> {
    while let Some(member) = members.iter().find(|member| is_stored(member)) {
        let sent = manifest_of(member).and_then(|(store, name, manifest)| {
            info_span!("read from the store")
                .in_scope(|| send_images(members, &manifest, &ReadAhead::none(&store), force))
                .map(|()| (store, name, manifest))
        });
        let (store, name, manifest) = sent.with_context(|| {
            format!(
                "{member} stays checkpointed, ready for another try, since its image cannot be brought in"
            )
        })?;
        ensure!(!is_stored(member), "{member} did not take its image");
        mark_spare_if_back(members, &store, &name, &manifest);
    }
    Ok(())
}

/// True if the members were streamed to a store, and would take over half of the host's free memory.
pub fn must_stream(members: &[Member]) -> bool {
    let streamed = || members.iter().filter(|member| member.is_streamed());
    let bytes: u64 = streamed().map(|member| member.field(Field::DirectPackedBytes)).sum();
    members.iter().all(|member| is_stored(member) == member.is_streamed())
        && streamed()
            .any(|member| !member.memory_limits().is_ok_and(|limits| bytes <= limits.tightest().bytes / 2))
}

pub fn mark_spare_if_back(members: &[Member], store: &Store, name: &str, manifest: &Manifest) {
    let back = members.iter().filter(|member| has_token(member, manifest) && !is_stored(member)).count();
    let release = || {
        store.begin_save_within(Duration::ZERO)?.commit(name, &Manifest { in_use: false, ..manifest.clone() })
    };
    // Root must not write where the process's own user tells it to.
    if manifest.in_use
        && store.is_own()
        && back == manifest.processes.len()
        && let Err(error) = release()
    {
        tracing::warn!("{name} still counts as in use: {error:#}");
    }
}

/// Removes the stored image of a process that has ended, which nothing can use any more. A snapshot stays.
pub fn remove_if_dead(member: &Member) {
    let Some((location, name)) = place_of(member).filter(|(_, name)| name.starts_with(STORED_PREFIX)) else {
        return;
    };
    let discard = || {
        let store = Store::chosen(Some(&location))?;
        if store.is_own() && store.find(&name)?.is_some_and(|manifest| has_token(member, &manifest)) {
            store.remove(&name)?;
            store.sweep()?;
        }
        anyhow::Ok(())
    };
    if let Err(error) = discard() {
        tracing::warn!("{name} is left in {location}: {error:#}");
    }
}

pub fn has_token(member: &Member, manifest: &Manifest) -> bool {
    member.page().is_some_and(|page| manifest::token_text(page.token()) == manifest.token)
}

/// Sends each member whose image is in `manifest` all that it lacks of that image.
pub fn send_images<'a>(
    members: impl IntoIterator<Item = &'a Member>,
    manifest: &Manifest,
    source: &ReadAhead,
    force: Option<Force>,
) -> anyhow::Result<()> {
    for member in members.into_iter().filter(|member| is_stored(member) && has_token(member, manifest)) {
        send_extents(member, manifest, |id| id == BLOCK_CACHE || !member.is_streamed(), source, force)?;
        ImageConnection::to(member)?.finish_fetch(token_of(manifest)?)?;
    }
    Ok(())
}

/// Sends a member the driver's images, after which it counts as streamed. Returns false if its shim cannot do that.
pub fn send_all_but_blocks(
    member: &Member,
    manifest: &Manifest,
    source: &ReadAhead,
    force: Option<Force>,
) -> anyhow::Result<bool> {
    send_extents(member, manifest, |id| id != BLOCK_CACHE, source, force)?;
    ImageConnection::to(member)?.fetch_all_but_blocks(token_of(manifest)?)
}

fn send_extents(
    member: &Member,
    manifest: &Manifest,
    is_wanted: impl Fn(u32) -> bool,
    source: &ReadAhead,
    force: Option<Force>,
) -> anyhow::Result<()> {
    let images = manifest
        .processes
        .get(member.field(Field::StoredAs) as usize)
        .context("the manifest lacks a process")?;
    let extents = || images.extents.iter().filter(|extent| is_wanted(extent.id));
    if member.is_stopped() {
        bail!(
            "it is stopped, and only its own threads can take the image; use `cuwake restore` once it runs"
        );
    }
    if force.is_none() {
        check_host_memory(member, extents().map(|extent| extent.content.data_bytes()).sum())?;
    }
    let pieces = extents().flat_map(|extent| {
        (0..).map(|index| Piece { extent: extent.id, index }).zip(extent.content.pieces())
    });
    send_pieces(member, token_of(manifest)?, &Vec::from_iter(pieces), source)
}

/// Each piece comes with its chunk and its length.
pub fn send_pieces(
    member: &Member,
    token: [u8; 16],
    pieces: &[(Piece, (Option<Hash>, usize))],
    source: &ReadAhead,
) -> anyhow::Result<()> {
    // A shim takes fewer connections than a bucket needs readers.
    let connect = |_| ImageConnection::to(member).map(Mutex::new);
    let connections = (0..worker_count()).map(connect).collect::<anyhow::Result<Vec<_>>>()?;
    let write = |piece: Piece, bytes: &[u8]| {
        let idle = connections.iter().find_map(Mutex::try_lock);
        idle.unwrap_or_else(|| connections[piece.index as usize % connections.len()].lock())
            .write(token, piece, bytes)
    };
    source.store.read_in_parallel(pieces, |scratch, &(piece, (hash, length))| match hash {
        Some(hash) => source.with_chunk(hash, length, scratch, |bytes| write(piece, bytes)),
        None => write(piece, &[]),
    })
}

fn check_host_memory(member: &Member, data: u64) -> anyhow::Result<()> {
    // An earlier try may have brought some of it in.
    let measured =
        member.page().zip(member.process.as_ref()).and_then(|(page, process)| measure_pool(page, process));
    let needed = data.saturating_sub(measured.map_or(member.field(Field::PoolBytes), |(bytes, _)| bytes));
    let free = match member.memory_limits() {
        Ok(limits) => limits.tightest().bytes,
        Err(error) => bail!(refused(format!(
            "cannot check host memory: {error:#}; --force=host-memory skips the check"
        ))),
    };
    ensure!(
        needed <= free,
        refused(format!(
            "it needs {} of host memory, and {} is free; free some, or raise the cgroup's limit",
            Bytes(needed),
            Bytes(free)
        ))
    );
    Ok(())
}
