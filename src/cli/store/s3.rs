//! A store in an S3 bucket. The usual `AWS_*` variables give the keys, the region and the endpoint.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use futures_util::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path;
use object_store::{BackoffConfig, Error, ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::runtime::Runtime;

use super::{Backend, Buffer, Object};
use crate::cli::failure::Failure;

/// With waits that grow from 0.1 s to 4 s, about 10 s of an outage are ridden out.
const RETRIES: usize = 8;

pub struct Bucket {
    client: AmazonS3,
    prefix: Path,
    runtime: Runtime,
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
        #[allow(
            deprecated,
            reason = "for lack of post-quantum key exchange; aws-lc takes minutes more to build"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let backoff = BackoffConfig {
            init_backoff: Duration::from_millis(100),
            max_backoff: Duration::from_secs(4),
            base: 3.0,
        };
        let retry = RetryConfig { backoff, max_retries: RETRIES, retry_timeout: Duration::from_secs(90) };
        let client = AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retry).build();
        let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
        Ok(Self { client: client.context("cannot set up S3; check the AWS_* variables")?, prefix, runtime })
    }

    fn path(&self, key: &str) -> Path {
        self.prefix.parts().chain(key.split('/').map(Into::into)).collect()
    }
}

/// The library's message has its causes in it already.
fn explain(error: Error) -> anyhow::Error {
    anyhow!("{error}\n  Check that the server is up, that the bucket exists, and the AWS_* variables")
}

impl Backend for Bucket {
    fn get(&self, key: &str, buffer: &mut Buffer) -> anyhow::Result<bool> {
        self.runtime.block_on(async {
            let found = match self.client.get(&self.path(key)).await {
                Err(Error::NotFound { .. }) => return Ok(false),
                found => found.map_err(explain)?,
            };
            buffer.room_for(found.meta.size)?;
            let (mut parts, mut rest) = (found.into_stream(), &mut buffer[..]);
            while let Some(part) = parts.try_next().await.map_err(explain)? {
                rest.split_off_mut(..part.len())
                    .context("S3 sent more than it announced")?
                    .copy_from_slice(&part);
            }
            if rest.is_empty() { Ok(true) } else { bail!("S3 sent less than it announced") }
        })
    }

    fn put(&self, key: &str, bytes: &[u8]) -> anyhow::Result<()> {
        self.runtime
            .block_on(self.client.put(&self.path(key), bytes.to_vec().into()))
            .map(drop)
            .map_err(explain)
    }

    fn delete(&self, key: &str) -> anyhow::Result<()> {
        match self.runtime.block_on(self.client.delete(&self.path(key))) {
            Ok(()) | Err(Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(explain(error)),
        }
    }

    fn list(&self, folder: &str) -> anyhow::Result<Vec<Object>> {
        let folder = self.path(folder);
        let objects = self.client.list(Some(&folder)).map_ok(|found| Object {
            name: found.location.as_ref()[folder.as_ref().len()..].trim_start_matches('/').to_owned(),
            bytes: found.size,
            modified: found.last_modified.into(),
        });
        self.runtime.block_on(objects.try_collect()).map_err(explain)
    }
}
