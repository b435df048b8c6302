//! A store in an S3 bucket. The usual `AWS_*` variables give the keys, the region and the endpoint.

use std::error::Error as _;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use futures_util::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::client::{HttpError, HttpErrorKind};
use object_store::path::Path;
use object_store::{BackoffConfig, Error, ObjectStore, ObjectStoreExt, RetryConfig};
use parking_lot::Mutex;
use tokio::runtime::Runtime;

use super::backend::{Backend, Object};
use super::buffer::Buffer;
use crate::os::failure::Failure;

/// A request is tried again for this long, however its random waits fall. That rides out 10 s with time to spare.
const OUTAGE: Duration = Duration::from_secs(12);
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// For one object or one page of a listing, with its retries and the fetching of keys.
const DEADLINE: Duration = Duration::from_secs(120);
/// For the calls that clear up after an outage has failed the command.
const DEADLINE_WHILE_DOWN: Duration = Duration::from_secs(2);
/// S3 takes some 50 ms to its first byte, and then sends about 90 MB/s. So a request for a chunk makes about 30 MB/s,
/// and this many fill a link of 25 Gbit/s.
const READS_AT_ONCE: usize = 128;
const ADVICE: &str = "Check that the server is up, that the bucket exists, and the AWS_* variables";

pub struct Bucket {
    client: AmazonS3,
    prefix: Path,
    runtime: Runtime,
    /// When a call ran out of tries, unless one has succeeded since.
    gave_up: Mutex<Option<Instant>>,
}

/// Profiles are not read, and to ignore one would sign as someone else or for another region. It is harmless if the
/// environment overrides both, as it would for AWS's own tools.
fn check_profile(variable: impl Fn(&str) -> Option<String>) -> Result<(), Failure> {
    let set = |name: &'static str| Some((name, variable(name).filter(|value| !value.trim().is_empty())?));
    let Some((name, profile)) = set("AWS_PROFILE").or(set("AWS_DEFAULT_PROFILE")) else { return Ok(()) };
    let mut fixes = Vec::new();
    if set("AWS_ACCESS_KEY_ID").is_none() {
        fixes.push("run `eval \"$(aws configure export-credentials --format env)\"`");
    }
    if set("AWS_REGION").or(set("AWS_DEFAULT_REGION")).is_none() {
        fixes.push("set AWS_REGION to what `aws configure get region` prints");
    }
    if fixes.is_empty() {
        return Ok(());
    }
    Err(Failure::Usage(format!(
        "{name} is {profile:?}, and cuwake reads no AWS profile; {}, or unset {name}",
        fixes.join(" and ")
    )))
}

impl Bucket {
    /// `place` is `BUCKET/PREFIX`.
    pub fn open(place: &str) -> anyhow::Result<Self> {
        let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));
        let Some(prefix) = Path::parse(prefix).ok().filter(|_| !bucket.is_empty()) else {
            bail!(Failure::Usage(format!(
                "s3://{place} is no place in a bucket; expected s3://BUCKET/PREFIX"
            )));
        };
        check_profile(|name| std::env::var(name).ok())?;
        #[allow(
            deprecated,
            reason = "for lack of post-quantum key exchange; aws-lc takes minutes more to build"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let backoff =
            BackoffConfig { init_backoff: Duration::from_millis(100), max_backoff: LONGEST_WAIT, base: 3.0 };
        let retry = RetryConfig { backoff, max_retries: 1000, retry_timeout: OUTAGE };
        let client = AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retry).build();
        let client = client.context("cannot set up S3; check the AWS_* variables")?;
        let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
        Ok(Self { client, prefix, runtime, gave_up: Mutex::default() })
    }

    fn path(&self, key: &str) -> Path {
        self.prefix.parts().chain(key.split('/').map(Into::into)).collect()
    }

    /// The library gives up on a request that stalled for all of `OUTAGE`, and on a delete or a listing that was cut
    /// off. Every call of ours is safe to repeat. `attempt` gets its deadline.
    fn call<T>(&self, mut attempt: impl AsyncFnMut(Duration) -> anyhow::Result<T>) -> anyhow::Result<T> {
        let since = Instant::now();
        let was_down = self.gave_up.lock().is_some_and(|time| time.elapsed() < OUTAGE);
        let deadline = if was_down { DEADLINE_WHILE_DOWN } else { DEADLINE };
        let mut outcome = self.runtime.block_on(attempt(deadline));
        while !was_down && outcome.as_ref().is_err_and(was_cut_off) {
            std::thread::sleep(LONGEST_WAIT / 4);
            outcome = self.runtime.block_on(attempt(deadline));
            if since.elapsed() > OUTAGE {
                break;
            }
        }
        if outcome.is_ok() || since.elapsed() > OUTAGE {
            *self.gave_up.lock() = outcome.is_err().then(Instant::now);
        }
        // The library's message has its causes in it already.
        outcome.map_err(|error| if error.is::<Error>() { anyhow!("{error}\n  {ADVICE}") } else { error })
    }
}

async fn within<T>(deadline: Duration, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let outcome = tokio::time::timeout(deadline, work).await;
    outcome.unwrap_or_else(|_| bail!("S3 gave no answer within {deadline:?}\n  {ADVICE}"))
}

fn was_cut_off(error: &anyhow::Error) -> bool {
    use HttpErrorKind::{Decode, Interrupted, Timeout};
    let mut kinds = error.chain().filter_map(|cause| cause.downcast_ref().map(HttpError::kind));
    kinds.any(|kind| matches!(kind, Timeout | Interrupted | Decode))
}

/// A bucket that is missing has the same status.
fn is_no_such_object(error: &Error) -> bool {
    matches!(error, Error::NotFound { .. })
        && !error.source().is_some_and(|cause| cause.to_string().contains("NoSuchBucket"))
}

impl Backend for Bucket {
    fn get(&self, key: &str, buffer: &mut Buffer) -> anyhow::Result<bool> {
        let mut get = async || {
            let found = match self.client.get(&self.path(key)).await {
                Err(error) if is_no_such_object(&error) => return Ok(false),
                found => found?,
            };
            buffer.room_for(found.meta.size)?;
            let (mut parts, mut rest) = (found.into_stream(), &mut buffer[..]);
            while let Some(part) = parts.try_next().await? {
                rest.split_off_mut(..part.len())
                    .context("S3 sent more than it announced")?
                    .copy_from_slice(&part);
            }
            if rest.is_empty() { Ok(true) } else { bail!("S3 sent less than it announced") }
        };
        self.call(async |deadline| within(deadline, get()).await)
    }

    fn reads_at_once(&self) -> usize {
        READS_AT_ONCE
    }

    fn put(&self, key: &str, bytes: &[u8]) -> anyhow::Result<()> {
        let put = async || Ok(self.client.put(&self.path(key), bytes.to_vec().into()).await?);
        self.call(async |deadline| within(deadline, put()).await).map(drop)
    }

    fn delete(&self, key: &str) -> anyhow::Result<()> {
        let delete = async || match self.client.delete(&self.path(key)).await {
            Err(error) if !is_no_such_object(&error) => Err(error.into()),
            _ => Ok(()),
        };
        self.call(async |deadline| within(deadline, delete()).await)
    }

    fn list(&self, folder: &str) -> anyhow::Result<Vec<Object>> {
        let folder = self.path(folder);
        self.call(async |deadline| {
            let (mut listing, mut objects) = (self.client.list(Some(&folder)), Vec::new());
            while let Some(found) = within(deadline, async { Ok(listing.try_next().await?) }).await? {
                let name = found.location.as_ref().strip_prefix(folder.as_ref());
                objects.push(Object {
                    name: name
                        .context("S3 listed what was not asked for")?
                        .trim_start_matches('/')
                        .to_owned(),
                    bytes: found.size,
                    modified: found.last_modified.into(),
                });
            }
            Ok(objects)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_profile_is_refused_unless_the_keys_and_the_region_are_given() {
        let verdict = |set: &[&str]| {
            check_profile(|name| set.contains(&name).then(|| "team".to_owned()))
                .map_err(|why| why.to_string())
        };
        assert_eq!(verdict(&[]), Ok(()));
        assert_eq!(verdict(&["AWS_PROFILE", "AWS_ACCESS_KEY_ID", "AWS_DEFAULT_REGION"]), Ok(()));
        assert!(verdict(&["AWS_PROFILE", "AWS_REGION"]).unwrap_err().contains("export-credentials"));
        assert!(
            verdict(&["AWS_DEFAULT_PROFILE", "AWS_ACCESS_KEY_ID"]).unwrap_err().contains("set AWS_REGION")
        );
    }
}
