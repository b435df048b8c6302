//! The process that saves an automatic snapshot once its server is healthy and warm. It is no part of the server's tree
//! or session, and the server does not depend on it.

use std::collections::BTreeSet;
use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::{Request, StatusCode};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::key::Key;
use super::requests::Busy;
use super::save::{self, SaveOptions};
use super::{ports, prune, read_files};
use crate::abi::units;
use crate::ops::options::Options;
use crate::os::process::Process;
use crate::os::{loopback, program};
use crate::store::Store;
use crate::store::manifest::Automatic;
use crate::telemetry::http;

const ORDER_VARIABLE: &str = "_CUWAKE_SAVER";
const DEFAULT_HEALTH: &str = "/health";
const POLL: Duration = Duration::from_millis(100);
const HEALTH_TIMEOUT: Duration = Duration::from_secs(5);
/// A first request may compile kernels.
const WARM_UP_TIMEOUT: Duration = Duration::from_secs(600);
/// The list of opened files grows for as long as the saver waits.
const WAIT_FOR_HEALTH: Duration = Duration::from_secs(3600);
const WAIT_FOR_REQUESTS: Duration = Duration::from_secs(3600);

#[derive(Default, Serialize, Deserialize)]
pub struct Order {
    pub root: (i32, u64),
    pub list: PathBuf,
    pub store: String,
    pub name: String,
    pub key: Key,
    pub command: Vec<String>,
    pub health: Option<String>,
    pub port: Option<u16>,
}

/// The saver holds `locked_list` as its stdin.
pub fn spawn(order: &Order, locked_list: File) -> anyhow::Result<()> {
    let mut saver = Command::new(program::own_program()?);
    saver.arg("snapshot-saver").env(ORDER_VARIABLE, serde_json::to_string(order)?);
    saver.env_remove("LD_PRELOAD").env_remove("CUWAKE_NAME").stdin(locked_list).stdout(Stdio::null());
    // SAFETY: these calls are async-signal-safe, and the middle process touches nothing.
    let detach = || match unsafe { libc::fork() } {
        -1 => Err(std::io::Error::last_os_error()),
        0 => Ok(rustix::process::setsid().map(drop)?),
        // SAFETY: as above.
        _ => unsafe { libc::_exit(0) },
    };
    // SAFETY: `detach` neither allocates nor takes a lock.
    unsafe { saver.pre_exec(detach) }.status().context("cannot start the process that saves the snapshot")?;
    Ok(())
}

pub fn run(options: Options) -> anyhow::Result<()> {
    let order = std::env::var(ORDER_VARIABLE).context("only `cuwake run --auto-snapshot` runs this")?;
    let order: Order = serde_json::from_str(&order)?;
    let root = Process::find(order.root.0)?.filter(|root| root.started == order.root.1);
    let outcome = root.as_ref().map_or(Ok(()), |root| save_when_warm(root, &order, options));
    let _ = std::fs::remove_file(&order.list);
    // A server that has ended says why itself.
    let has_ended = root.is_none_or(|root| !root.is_alive());
    outcome.or_else(
        |error| if has_ended { Ok(()) } else { Err(error.context("no automatic snapshot is saved")) },
    )
}

fn save_when_warm(root: &Process, order: &Order, options: Options) -> anyhow::Result<()> {
    http::runtime()?
        .block_on(async { warm_up(wait_until_healthy(root, order, WAIT_FOR_HEALTH).await?).await })?;
    // Now, so that the weights are not hashed while the server is held.
    let known =
        read_files::identify(&order.list, &Automatic { key: order.key.clone(), ..Automatic::default() })?;
    let automatic = Some((known, order.list.clone()));
    let (target, name, command) = (root.pid.to_string(), order.name.clone(), order.command.clone());
    let wait = Some(WAIT_FOR_REQUESTS);
    let save_options = SaveOptions { target, name, end: false, wait, command, automatic, options };
    let report =
        save::save(&Store::chosen(Some(&order.store))?, &save_options).map_err(|error| {
            match error.is::<Busy>() {
                true => {
                    anyhow!("{error}; at its next start, hold its clients back until the snapshot is saved")
                }
                false => error,
            }
        })?;
    let size = units::Bytes(report.entry.stored_bytes);
    tracing::info!("saved {} in {:.2} s, {size}; the next start will use it", order.name, report.seconds);
    let pruned = Store::chosen(Some(&order.store)).and_then(|store| prune::to_budget(&store));
    pruned.unwrap_or_else(|error| tracing::warn!("old snapshots are left: {error:#}"));
    Ok(())
}

async fn wait_until_healthy(root: &Process, order: &Order, limit: Duration) -> anyhow::Result<SocketAddr> {
    let (path, began) = (order.health.as_deref().unwrap_or(DEFAULT_HEALTH), Instant::now());
    let mut last_seen = "it listens on no likely port".to_owned();
    loop {
        ensure!(root.is_alive(), "it has ended");
        // A process that exits while it is looked at is an error, which the next look does not meet.
        let listeners = match order.port {
            Some(port) => [(Ipv4Addr::LOCALHOST, port).into()].into(),
            None => likely_listeners(root, &order.command).unwrap_or_default(),
        };
        for at in listeners.into_iter().map(loopback::way_to) {
            // A server that has no such route is up as soon as it answers.
            let is_up = |status: StatusCode| status.is_success() || (status == 404 && order.health.is_none());
            last_seen = match ask(at, path, None, HEALTH_TIMEOUT).await {
                Ok((status, _)) if is_up(status) => return Ok(at),
                Ok((status, _)) => format!("http://{at}{path} answers {status}"),
                Err(error) => format!("http://{at}{path} does not answer: {error:#}"),
            };
        }
        ensure!(
            began.elapsed() < limit,
            "it is not healthy after {limit:?}, and {last_seen}; give --health and --port for plain HTTP that needs no key"
        );
        tokio::time::sleep(POLL).await;
    }
}

/// An engine's workers listen long before its front does, on ports that the kernel has picked, and speak no HTTP.
fn likely_listeners(root: &Process, command: &[String]) -> anyhow::Result<BTreeSet<SocketAddr>> {
    let range = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range")?;
    let first_picked: u16 = range.split_whitespace().next().unwrap_or_default().parse()?;
    let mut listeners = ports::main_listeners(&Process::trees(vec![root.clone()])?)?;
    listeners.retain(|at| {
        at.port() < first_picked || command.iter().any(|word| word.contains(&at.port().to_string()))
    });
    Ok(listeners)
}

/// Asks for two tokens, if the server lists a model. One that makes no text turns that down.
async fn warm_up(at: SocketAddr) -> anyhow::Result<()> {
    let (_, list) = ask(at, "/v1/models", None, WARM_UP_TIMEOUT).await?;
    let Some(model) = list["data"][0].get("id") else { return Ok(()) };
    let request = json!({ "model": model, "prompt": "Hello", "max_tokens": 2, "temperature": 0 });
    let (status, _) = ask(at, "/v1/completions", Some(request), WARM_UP_TIMEOUT).await?;
    ensure!(!status.is_server_error() || status == 501, "it answers its first request with {status}");
    Ok(())
}

/// An answer that is not JSON is null.
async fn ask(
    at: SocketAddr,
    path: &str,
    body: Option<Value>,
    limit: Duration,
) -> anyhow::Result<(StatusCode, Value)> {
    let request = Request::builder()
        .method(if body.is_some() { "POST" } else { "GET" })
        .uri(format!("http://{at}{path}"));
    let body = Full::<Bytes>::from(body.map(|body| body.to_string()).unwrap_or_default());
    let request =
        request.header("content-type", "application/json").header("connection", "close").body(body)?;
    let call = async {
        let (head, body) =
            Client::builder(TokioExecutor::new()).build_http().request(request).await?.into_parts();
        let body = Limited::new(body, 1 << 20).collect().await.map_err(anyhow::Error::from_boxed)?;
        Ok((head.status, serde_json::from_slice(&body.to_bytes()).unwrap_or_default()))
    };
    tokio::time::timeout(limit, call).await?
}

#[test]
fn a_server_that_never_gets_healthy_is_given_up_with_what_it_answered() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        let client = listener.accept().unwrap().0;
        let mut lines = std::io::BufRead::lines(std::io::BufReader::new(&client));
        lines.find(|line| line.as_ref().unwrap().is_empty());
        std::io::Write::write_all(&mut &client, b"HTTP/1.1 401 \r\nContent-Length: 0\r\n\r\n")
    });
    let (order, root) = (Order { port: Some(port), ..Order::default() }, Process::own().unwrap());
    let error =
        http::runtime().unwrap().block_on(wait_until_healthy(&root, &order, Duration::ZERO)).unwrap_err();
    assert!(
        error.to_string().contains(&format!("{port}/health answers 401 Unauthorized; give --health")),
        "{error}"
    );
}
