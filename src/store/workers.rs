//! Shares a list of chunks among threads, each with buffers of its own, so memory stays bounded.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::os::{cpus, threads};

/// Enough to keep a disk or a network busy on a small host. Each may have a connection to a shim, which takes 32.
pub fn worker_count() -> usize {
    cpus::usable().clamp(8, 16)
}

/// The results in order, or an error, after which no more items are begun.
pub fn in_parallel<Item: Sync, State, Done: Send>(
    items: &[Item],
    start: impl Fn() -> anyhow::Result<State> + Sync,
    work: impl Fn(&mut State, &Item) -> anyhow::Result<Done> + Sync,
) -> anyhow::Result<Vec<Done>> {
    on_threads(worker_count(), items, start, work)
}

/// It uses fewer than `most` if no more will start.
pub fn on_threads<Item: Sync, State, Done: Send>(
    most: usize,
    items: &[Item],
    start: impl Fn() -> anyhow::Result<State> + Sync,
    work: impl Fn(&mut State, &Item) -> anyhow::Result<Done> + Sync,
) -> anyhow::Result<Vec<Done>> {
    let next = AtomicUsize::new(0);
    let run = || {
        let (mut state, mut done) = (start()?, Vec::new());
        loop {
            let index = next.fetch_add(1, Relaxed);
            let Some(item) = items.get(index) else { return anyhow::Ok(done) };
            done.push((index, work(&mut state, item)?));
        }
    };
    let run = || run().inspect_err(|_| next.store(items.len(), Relaxed));
    let shares = std::thread::scope(|scope| {
        let mut spawns = (0..most.min(items.len())).map(|_| threads::spawn_in(scope, run));
        let first = spawns.next().transpose()?;
        let workers: Vec<_> = first.into_iter().chain(spawns.map_while(Result::ok)).collect();
        let shares: Vec<_> =
            workers.into_iter().map(|worker| worker.join().expect("a worker does not panic")).collect();
        shares.into_iter().collect::<anyhow::Result<Vec<_>>>()
    })?;
    let mut done: Vec<_> = shares.into_iter().flatten().collect();
    done.sort_unstable_by_key(|(index, _)| *index);
    Ok(done.into_iter().map(|(_, done)| done).collect())
}
