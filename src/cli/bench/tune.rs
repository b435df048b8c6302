//! `cuwake bench --tune`: searches for the settings under which this host copies fastest.

use anyhow::{Context, bail};
use serde::Serialize;
use serde_json::json;

use super::arguments::Arguments;
use super::measure::Setup;
use super::method::Method;
use super::report::SIMULATED;
use crate::abi::settings::{CacheHint, CopyKernel, MAX_THREADS};
use crate::cli::output;
use crate::os::cpus;
use crate::os::failure::Failure;

/// The best of many trials is partly luck, so it must beat the defaults again, each time by this factor.
const WORTH_CHANGING: f64 = 1.02;
const REMATCHES: usize = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Choice {
    threads: Option<usize>,
    cache: CacheHint,
    copy: CopyKernel,
}

impl Choice {
    fn variables(self) -> [(&'static str, String); 3] {
        [
            ("CUWAKE_THREADS", self.threads.map_or("auto".to_owned(), |threads| threads.to_string())),
            ("CUWAKE_CACHE", self.cache.word().to_owned()),
            ("CUWAKE_COPY", self.copy.word().to_owned()),
        ]
    }

    fn assignments(self) -> [String; 3] {
        self.variables().map(|(name, value)| format!("{name}={value}"))
    }

    fn json(self) -> serde_json::Value {
        self.variables().into_iter().collect()
    }
}

/// What this CPU offers.
struct Candidates {
    threads: Vec<usize>,
    caches: Vec<CacheHint>,
    copies: Vec<CopyKernel>,
}

impl Candidates {
    fn here() -> Self {
        let caches = [CacheHint::Keep, CacheHint::Demote, CacheHint::Flush];
        let copies = [CopyKernel::Avx512, CopyKernel::Avx2, CopyKernel::Portable];
        Self {
            threads: thread_counts(cpus::usable()),
            caches: caches.into_iter().filter(|cache| cache.runs_here()).collect(),
            // The first is what `auto` takes.
            copies: copies.into_iter().filter(|copy| copy.runs_here()).skip(1).collect(),
        }
    }
}

/// From a quarter of the CPUs to all of them, counting at most 32.
fn thread_counts(cpus: usize) -> Vec<usize> {
    let most = cpus.clamp(1, MAX_THREADS / 2);
    let ladder = [1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 20, 24].into_iter();
    ladder.filter(|count| (most.div_ceil(4)..most).contains(count)).chain([most]).collect()
}

/// The best choice, and how many times faster than the defaults it was in the rematches.
fn search(
    candidates: &Candidates,
    mut rate_of: impl FnMut(Choice) -> anyhow::Result<f64>,
) -> anyhow::Result<(Choice, f64)> {
    let defaults = Choice::default();
    let mut best = (defaults, rate_of(defaults)?);
    let mut consider = |best: &mut (Choice, f64), choice| {
        let rate = rate_of(choice)?;
        *best = if rate > best.1 { (choice, rate) } else { *best };
        anyhow::Ok(())
    };
    // These two are tried together, since clearing the cache pays only when there are threads to spare.
    for &threads in &candidates.threads {
        for &cache in &candidates.caches {
            consider(&mut best, Choice { threads: Some(threads), cache, ..defaults })?;
        }
    }
    for &copy in &candidates.copies {
        let choice = Choice { copy, ..best.0 };
        consider(&mut best, choice)?;
    }
    let mut gains = Vec::new();
    while best.0 != defaults && gains.len() < REMATCHES && gains.iter().all(|gain| *gain >= WORTH_CHANGING) {
        let baseline = rate_of(defaults)?;
        gains.push(rate_of(best.0)? / baseline);
    }
    let gain = gains.into_iter().reduce(f64::min).filter(|gain| *gain >= WORTH_CHANGING);
    Ok(gain.map_or((defaults, 1.0), |gain| (best.0, gain)))
}

/// With a preallocated pool, which makes the first cycle short.
pub fn method(arguments: &Arguments) -> anyhow::Result<Method> {
    match arguments.only[..] {
        [] | [Method::Threads | Method::Preallocated] => Ok(Method::Preallocated),
        [Method::Direct | Method::DirectPreallocated] => Ok(Method::DirectPreallocated),
        _ => bail!(Failure::Usage("--tune takes one engine: --only threads or --only direct".to_owned())),
    }
}

#[derive(Serialize)]
struct Trial {
    settings: serde_json::Value,
    copy_out_gb_per_second: f64,
    copy_in_gb_per_second: f64,
}

pub(super) fn tune(
    setup: &Setup,
    method: Method,
    gpu: String,
    simulated: bool,
    json: bool,
) -> anyhow::Result<()> {
    let say = |text: &str| (!json).then(|| output::remark(text));
    simulated.then(|| say(SIMULATED));
    let mut trials = Vec::new();
    let (best, gain) = search(&Candidates::here(), |choice| {
        let title = choice.assignments().join(" ");
        let cycles = setup.time(method, &title, &choice.variables())?.warm_cycles;
        let out = median(cycles.iter().filter_map(|cycle| cycle.copy_out_gb_per_second))?;
        let back = median(cycles.iter().filter_map(|cycle| cycle.copy_in_gb_per_second))?;
        say(&format!("{title:<64}{out:>5.1} GB/s out {back:>5.1} GB/s in"));
        trials.push(Trial {
            settings: choice.json(),
            copy_out_gb_per_second: out,
            copy_in_gb_per_second: back,
        });
        // The rate of a whole cycle.
        Ok(2.0 / (1.0 / out + 1.0 / back))
    })?;
    if json {
        return output::json(&json!({
            "gpu": gpu, "simulated": simulated, "cpus": cpus::usable(), "method": method,
            "settings": best.json(), "gain": gain, "trials": trials,
        }));
    }
    let on = if simulated { "on the simulated driver, which says nothing of a GPU" } else { "on this host" };
    match best == Choice::default() {
        true => say(&format!("nothing beat the defaults {on}")),
        false => say(&format!("these copy {:.0}% faster than the defaults {on}", 100.0 * (gain - 1.0))),
    };
    output::line(best.assignments().join("\n"))
}

fn median(rates: impl Iterator<Item = f64>) -> anyhow::Result<f64> {
    let mut rates: Vec<_> = rates.collect();
    rates.sort_by(f64::total_cmp);
    rates.get(rates.len() / 2).copied().context("nothing was copied; raise --size")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn candidates() -> Candidates {
        Candidates {
            threads: vec![4, 8, 12],
            caches: vec![CacheHint::Keep, CacheHint::Flush],
            copies: vec![CopyKernel::Avx2],
        }
    }

    #[test]
    fn it_finds_a_pair_that_pays_only_together_and_then_the_kernel() {
        let rate = |choice: Choice| match (choice.threads, choice.cache, choice.copy) {
            (Some(8), CacheHint::Flush, CopyKernel::Avx2) => Ok(45.0),
            (Some(8), CacheHint::Flush, _) => Ok(40.0),
            (None, ..) => Ok(30.0),
            _ => Ok(20.0),
        };
        let best = Choice { threads: Some(8), cache: CacheHint::Flush, copy: CopyKernel::Avx2 };
        assert_eq!(search(&candidates(), rate).unwrap(), (best, 1.5));
    }

    #[test]
    fn one_lucky_trial_does_not_displace_the_defaults() {
        for lucky in 0..12 {
            let mut number = 0..;
            let rate = |_| Ok(if number.next() == Some(lucky) { 40.0 } else { 30.0 });
            assert_eq!(search(&candidates(), rate).unwrap(), (Choice::default(), 1.0));
        }
    }

    #[test]
    fn thread_counts_suit_the_host() {
        assert_eq!(thread_counts(1), [1]);
        assert_eq!(thread_counts(16), [4, 6, 8, 10, 12, 14, 16]);
        assert_eq!(thread_counts(192), [8, 10, 12, 14, 16, 20, 24, 32]);
    }
}
