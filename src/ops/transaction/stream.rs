//! Streams the direct engine's memory to a store where the host cannot hold it, and back from there.
//!
//! The GPU keeps every byte until the manifest is durable. The driver's own image, which is small, stays in memory.

use std::time::Instant;

use anyhow::{Context, bail, ensure};
use tracing::info_span;

use super::steps::on_each;
use super::{Handle, Transaction};
use crate::abi::cuda::{State, Step};
use crate::abi::page::Field;
use crate::abi::protocol::{BLOCK_CACHE, PIECE, Piece, Reply, Request, StoredPlace, Window};
use crate::abi::units::GIB;
use crate::ops::options::Amount;
use crate::ops::stored::{self, ReadAhead, Stored, pieces_of};
use crate::store::manifest::{Content, Extent, Images};
use crate::store::{Save, Store};
use crate::target::Member;

/// Windows of a quarter of the memory that is free, up to 1 GiB.
fn windows(member: &Member, pages: usize) -> anyhow::Result<impl Iterator<Item = Window> + use<>> {
    let size = ((member.memory_limits()?.tightest().bytes / 4).min(GIB) as usize / PIECE).max(2);
    Ok((0..pages)
        .step_by(size)
        .map(move |start| Window { start: start as u32, end: pages.min(start + size) as u32 }))
}

impl Transaction<'_> {
    /// As `checkpoint`. Where that is refused for lack of host memory and there is a store, at `location` or in
    /// `CUWAKE_STORE`, everything leaves through that.
    pub fn checkpoint_or_stream(
        &mut self,
        amount: Amount,
        location: Option<&str>,
    ) -> anyhow::Result<Option<Stored>> {
        self.checkpoint(amount).map(|()| None).or_else(|refusal| self.stream_instead(refusal, location))
    }

    /// For a checkpoint that has failed, which this tries again through the store if that could help.
    pub fn stream_instead(
        &mut self,
        refusal: anyhow::Error,
        location: Option<&str>,
    ) -> anyhow::Result<Option<Stored>> {
        let is_as_before =
            self.handles.iter().all(|handle| handle.state.is_ok() && !handle.is(State::Locked));
        if !(self.checks.could_stream() && is_as_before) {
            return Err(refusal);
        }
        let Some(store) = Store::if_named(location)? else { return Err(refusal) };
        let (save, started) = (store.begin_save()?, Instant::now());
        self.checks.count_on_streaming();
        let _signals = self.prepare(Amount::Everything)?;
        let mut name = None;
        if self.each_sharer(&Request::Detach, "detach", |_| true) {
            let saved = info_span!("stream to the store").in_scope(|| self.stream_out(&store, &save));
            name = saved.map_err(|error| self.errors.push(format!("{error:#}"))).ok();
        }
        let outcome = match name {
            Some(name) if self.each(&Step::Checkpoint, |_| true).is_empty() => {
                let (store, seconds) = (store.location.clone(), started.elapsed().as_secs_f64());
                Ok(Some(Stored { store, name, written_bytes: save.written(), seconds }))
            }
            _ => {
                // The first leaves checkpointed those whose memory is in the store.
                let _ = (self.roll_back() || self.roll_back(), store.owe_sweep());
                Err(self.failure("checkpoint"))
            }
        };
        save.finish();
        outcome
    }

    /// Returns the manifest's name.
    fn stream_out(&mut self, store: &Store, save: &Save) -> anyhow::Result<String> {
        let limit = self.options.timeout;
        let is_direct =
            |handle: &&mut Handle| handle.is(State::Locked) && handle.member.field(Field::DirectHeld) != 0;
        let (mut holders, mut processes) = (Vec::new(), Vec::new());
        for handle in self.handles.iter_mut().filter(is_direct) {
            let member = handle.member;
            let mut fill = |window| match handle.request(&Request::SaveWindow(window), limit)? {
                Reply::Extents { extents, .. } => extents.first().copied().context("it lists no block cache"),
                _ => bail!("the shim of {member} is too old to stream"),
            };
            let extent = fill(Window { start: 0, end: 0 })?;
            let (pieces, mut chunks) = (pieces_of(&extent), Vec::new());
            for window in windows(member, pieces.len())? {
                fill(window)?;
                chunks.extend(stored::save_pieces(member, &pieces[window.pages()], save)?);
            }
            if extent.length > 0 {
                let content = Content { length: extent.length, chunks };
                processes.push(Images { extents: vec![Extent { id: extent.id, content }], gpu: None });
                holders.push(handle);
            }
        }
        let members: Vec<_> = holders.iter().map(|handle| handle.member).collect();
        let (name, manifest) = stored::commit(&self.target.label, &members, processes, store, save)?;
        let token = stored::token_of(&manifest)?;
        for (handle, process) in holders.into_iter().zip(0..) {
            let (member, earlier) = (handle.member, stored::place_of(handle.member));
            let place = StoredPlace {
                checkpoint: 0,
                token,
                process,
                store: store.location.clone(),
                manifest: name.clone(),
            };
            handle.resumed_from.get_or_insert(handle.initial);
            ensure!(
                handle.request(&Request::Streamed(place), limit)? == Reply::Done,
                "{member} has kept its copies"
            );
            stored::remove_if_spare(earlier, store);
        }
        Ok(name)
    }

    /// For members whose contexts are back, and whose memory is still in a store. They stay checkpointed.
    pub(super) fn stream_in(&mut self, wanted: impl Fn(&Handle) -> bool) -> bool {
        let (limit, count, members) = (self.options.timeout, self.errors.len(), &self.target.members);
        let is_due = |it: &&mut Handle| it.member.is_streamed() && it.is(State::Checkpointed) && wanted(it);
        let preloaded = self.handles.iter_mut().filter(|it| is_due(it) && it.preloaded.is_some());
        for error in
            on_each(preloaded, |handle| handle.load_preloaded(limit)).into_iter().filter_map(Result::err)
        {
            tracing::warn!("the weights are read a second time: {error}");
        }
        for handle in self.handles.iter_mut().filter(is_due) {
            let member = handle.member;
            let mut stream = || {
                let (store, name, manifest) = stored::manifest_of(member)?;
                let images = manifest.processes.get(member.field(Field::StoredAs) as usize);
                let extent = images
                    .and_then(|images| images.extents.iter().find(|extent| extent.id == BLOCK_CACHE))
                    .context("the manifest lacks a process")?;
                let token = stored::token_of(&manifest)?;
                let pieces: Vec<_> = (0..)
                    .map(|index| Piece { extent: BLOCK_CACHE, index })
                    .zip(extent.content.pieces())
                    .collect();
                for window in windows(member, pieces.len())? {
                    stored::send_pieces(member, token, &pieces[window.pages()], &ReadAhead::none(&store))?;
                    ensure!(
                        handle.request(&Request::LoadWindow(window), limit)? == Reply::Done,
                        "it lacks some pieces"
                    );
                }
                member.refresh()?;
                ensure!(!member.is_streamed(), "the manifest lacks part of the image that it gave up");
                stored::mark_spare_if_back(members, &store, &name, &manifest);
                Ok(())
            };
            if let Err(error) = info_span!("stream from the store").in_scope(&mut stream) {
                self.errors
                    .push(format!("the memory of {member} cannot be brought in: {error:#}; nothing is lost"));
            }
        }
        self.errors.len() == count
    }
}
