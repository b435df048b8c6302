//! Judges from its health checks whether an awake model has failed, and from its progress whether a job has frozen.

use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_secs(5);
const PERIOD_WHILE_FAILING: Duration = Duration::from_millis(500);
/// A server may answer no check, or fail each, during a long request. While its GPU is not needed, that is borne for this
/// many times `health_timeout`.
const PATIENCE_FACTOR: u32 = 40;
const FREEZE_FACTOR: u32 = 2;

pub struct Failure {
    pub cause: String,
    pub is_silent: bool,
}

/// Since the model entered its stage.
#[derive(Default)]
pub struct Health {
    last_check: Option<Instant>,
    is_checking: bool,
    is_doubted: bool,
    failure: Option<Failure>,
    /// The last count of its work, and since when that has stood while it was failing or in a job.
    standstill: Option<(u64, Instant)>,
}

impl Health {
    /// Has the next check made soon.
    pub fn doubt(&mut self) {
        self.is_doubted = true;
    }

    /// If this returns true, the caller must make the check and `record` it.
    pub fn begin_check(&mut self, now: Instant) -> bool {
        let period = if self.failure.is_some() || self.is_doubted { PERIOD_WHILE_FAILING } else { PERIOD };
        let is_due = !self.is_checking && now >= *self.last_check.get_or_insert(now) + period;
        if is_due {
            (self.last_check, self.is_checking, self.is_doubted) = (Some(now), true, false);
        }
        is_due
    }

    pub fn is_failing(&self) -> bool {
        self.failure.is_some()
    }

    pub fn record(&mut self, failure: Option<Failure>) {
        // It began in an earlier stage otherwise.
        if std::mem::take(&mut self.is_checking) {
            self.failure = failure;
        }
    }

    /// Why an awake model must be started again. One that still sends `answers` never must.
    pub fn verdict(
        &mut self,
        answers: u64,
        is_busy: bool,
        is_in_the_way: bool,
        timeout: Duration,
        now: Instant,
    ) -> Option<String> {
        let stood = self.stood_still(self.failure.as_ref().map(|_| answers), now);
        let Failure { cause, is_silent } = self.failure.as_ref()?;
        let may_be_working = (*is_silent || is_busy) && !is_in_the_way;
        let limit = timeout.saturating_mul(if may_be_working { PATIENCE_FACTOR } else { 1 });
        (stood >= limit).then(|| format!("it has been unhealthy for {limit:?}: {cause}"))
    }

    /// Why a model must be killed whose checkpoint or restore has this `progress`.
    pub fn freeze(&mut self, progress: Option<u64>, timeout: Duration, now: Instant) -> Option<String> {
        let limit = timeout.saturating_mul(FREEZE_FACTOR);
        (self.stood_still(progress, now) >= limit)
            .then(|| format!("it has been frozen in the driver for {limit:?}"))
    }

    fn stood_still(&mut self, count: Option<u64>, now: Instant) -> Duration {
        self.standstill =
            count.map(|count| self.standstill.filter(|(old, _)| *old == count).unwrap_or((count, now)));
        self.standstill.map_or(Duration::ZERO, |(_, since)| now - since)
    }
}

/// How long a model has had requests open, and has neither answered nor made a token. vLLM's health check passes while
/// its engine hangs, and a long answer that is not streamed is as silent, so only the engine's own count tells.
#[derive(Default)]
pub struct Stall {
    answers: u64,
    /// The last count, and when it was made.
    tokens: Option<(u64, Instant)>,
    time: Duration,
}

impl Stall {
    /// For each health check. Returns true if the tokens are worth counting.
    pub fn is_silent(&mut self, answers: u64, is_busy: bool) -> bool {
        let is_silent = is_busy && answers == self.answers;
        if !is_silent {
            *self = Self { answers, ..Self::default() };
        }
        is_silent
    }

    /// For a check that found a request open, and passed. `None` if the server does not count its tokens.
    pub fn record(&mut self, tokens: Option<u64>, now: Instant) {
        self.time = match self.tokens {
            // A longer gap was spent off the GPU.
            Some((before, then)) if tokens == Some(before) => self.time + PERIOD.min(now - then),
            _ => Duration::ZERO,
        };
        self.tokens = tokens.map(|tokens| (tokens, now));
    }

    pub fn verdict(&self, timeout: Duration) -> Option<String> {
        let limit = timeout.saturating_mul(PATIENCE_FACTOR);
        (self.time >= limit)
            .then(|| format!("its engine has made no token for {limit:?}, with requests open"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_model_that_counts_its_tokens_and_makes_none_has_stalled() {
        let stalls_at = |period: Duration, checks: &[(u64, Option<u64>)]| {
            let (mut stall, zero) = (Stall::default(), Instant::now());
            for (index, (answers, tokens)) in (0..).zip(checks) {
                stall.is_silent(*answers, true).then(|| stall.record(*tokens, zero + period * index));
            }
            stall.verdict(2 * PERIOD / PATIENCE_FACTOR).is_some()
        };
        let stalls = |checks: &[_]| stalls_at(PERIOD, checks);
        assert!(stalls(&[(0, Some(7)); 3]));
        assert!(!stalls(&[(0, Some(7)); 2]) && !stalls(&[(0, None); 9]));
        assert!(!stalls(&[(0, Some(7)), (0, Some(7)), (0, Some(8))]));
        assert!(!stalls(&[(0, Some(7)), (0, Some(7)), (1, Some(7))]));
        assert!(
            !stalls_at(PERIOD_WHILE_FAILING, &[(0, Some(7)); 9])
                && !stalls_at(99 * PERIOD, &[(0, Some(7)); 2])
        );
    }

    #[test]
    fn a_model_that_answers_is_spared_and_a_silent_one_for_long_unless_it_is_in_the_way() {
        let (zero, timeout) = (Instant::now(), Duration::from_secs(15));
        let at = |second| zero + Duration::from_secs(second);
        let mut health = Health::default();
        assert!(!health.begin_check(zero) && health.begin_check(at(5)) && !health.begin_check(at(99)));
        health.record(Some(Failure { cause: "no answer".to_owned(), is_silent: true }));
        let mut is_failed = |answers, is_in_the_way, second| {
            health.verdict(answers, false, is_in_the_way, timeout, at(second)).is_some()
        };
        assert_eq!([is_failed(0, true, 10), is_failed(1, true, 30), is_failed(1, true, 44)], [false; 3]);
        assert_eq!(
            [is_failed(1, true, 45), is_failed(1, false, 629), is_failed(1, false, 630)],
            [true, false, true]
        );
    }
}
