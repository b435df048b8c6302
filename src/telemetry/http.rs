//! The HTTP/1.1 server under `cuwake metrics` and `cuwake serve`.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use futures_util::TryFutureExt;
use hyper::Request;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::net::sockopt::set_socket_linger;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::Runtime;
use tokio::sync::{Semaphore, watch};

/// How long a client may take to send a request's headers, pause in its body, or leave a response unread.
pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(60);

const MOST_CONNECTIONS: u64 = 16_384;
/// While there is no room for more connections, one is closed that has begun no request for this long.
const CROWDED_TIMEOUT: Duration = Duration::from_secs(5);
/// For each connection, and so for a request's headers.
const BUFFER_BYTES: usize = 64 << 10;

/// A request extension: the client's address.
#[derive(Clone, Copy)]
pub struct Peer(pub SocketAddr);

/// Parses `ADDRESS:PORT`, or a port alone, which means that port on loopback.
pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    let on_loopback = text.parse().ok().map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    on_loopback
        .or_else(|| text.to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6))
        .ok_or_else(|| "expected a port, or an address such as 127.0.0.1:8000 or 0.0.0.0:8000".to_owned())
}

pub fn runtime() -> std::io::Result<Runtime> {
    let threads = crate::os::cpus::usable().clamp(1, 4);
    tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()
}

static DESCRIPTOR_LIMIT: OnceLock<Rlimit> = OnceLock::new();

/// Raises the limit on open files to its maximum. Each proxied request takes two, and the usual limit is 1,024.
pub fn allow_many_connections() {
    let limit = DESCRIPTOR_LIMIT.get_or_init(|| getrlimit(Resource::Nofile));
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..*limit });
}

/// Undoes `allow_many_connections`. A child calls it between fork and exec.
pub fn restore_descriptor_limit() {
    DESCRIPTOR_LIMIT.get().inspect(|limit| _ = setrlimit(Resource::Nofile, **limit));
}

/// Must be called inside a tokio runtime.
pub fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(4096)
    };
    bind().with_context(|| format!("cannot listen on {address} (give another with --listen)"))
}

pub struct OpenConnections(watch::Sender<()>);

impl OpenConnections {
    /// Returns once each has finished the request that it is in.
    pub async fn shutdown(self) {
        self.0.send_replace(());
        self.0.closed().await;
    }
}

/// Answers requests until `stop`, and returns the connections that are still open. It replaces `axum::serve`, which
/// has no cap on connections and no setting for the header timeout.
pub async fn serve(listener: TcpListener, router: Router, stop: impl Future<Output = ()>) -> OpenConnections {
    let (open, mut stop) = (watch::Sender::new(()), std::pin::pin!(stop));
    // Clients get a quarter of the descriptors. The rest are for connections to the models, and for checkpoints.
    let max_connections =
        getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(4 * MOST_CONNECTIONS) / 4;
    let permits = Arc::new(Semaphore::new(max_connections as usize));
    let times_filled = Arc::new(AtomicU64::new(0));
    loop {
        let next = async {
            let permit = permits.clone().acquire_owned().await;
            times_filled.fetch_add(u64::from(permits.available_permits() == 0), Relaxed);
            (permit, listener.accept().await)
        };
        let (permit, accepted) = tokio::select! {
            accepted = next => accepted,
            () = &mut stop => return OpenConnections(open),
        };
        let Ok((mut stream, peer)) = accepted else {
            // The likely cause is that no descriptor is free, so wait for one to close.
            tokio::time::sleep(Duration::from_millis(20)).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let _ = rustix::net::sockopt::set_tcp_user_timeout(&stream, CLIENT_TIMEOUT.as_millis() as u32);
        let (router, mut must_end) = (TowerToHyperService::new(router.clone()), open.subscribe());
        let (requests, permits) = (Arc::new(AtomicU64::new(0)), permits.clone());
        let times_filled = times_filled.clone();
        let is_crowded = move || permits.available_permits() == 0;
        let service = service_fn({
            let (requests, is_crowded) = (requests.clone(), is_crowded.clone());
            move |mut request: Request<Incoming>| {
                requests.fetch_add(1, Relaxed);
                request.extensions_mut().insert(Peer(peer));
                let is_crowded = is_crowded.clone();
                // Its client then queues behind those that wait for a connection.
                router.call(request).map_ok(move |mut response| {
                    response
                        .headers_mut()
                        .extend(is_crowded().then(|| (CONNECTION, HeaderValue::from_static("close"))));
                    response
                })
            }
        });
        tokio::spawn(async move {
            // An HTTP/1.0 answer ends with its connection, so only a reset shows that it was cut, even by our death.
            let _ = set_socket_linger(&stream, Some(Duration::ZERO));
            let mut connection = http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(CLIENT_TIMEOUT)
                .max_buf_size(BUFFER_BYTES)
                .serve_connection(TokioIo::new(&mut stream), service);
            let is_in_the_way = async {
                loop {
                    let (before, fills, was_crowded) =
                        (requests.load(Relaxed), times_filled.load(Relaxed), is_crowded());
                    tokio::time::sleep(CROWDED_TIMEOUT).await;
                    // Not whether it is crowded now, or the first few to close would spare all the others.
                    if (was_crowded || times_filled.load(Relaxed) != fills)
                        && requests.load(Relaxed) == before
                    {
                        break;
                    }
                }
            };
            let outcome = tokio::select! {
                outcome = &mut connection => Some(outcome),
                _ = must_end.changed() => None,
                // hyper would wait for the rest of a first request's headers.
                () = is_in_the_way => (requests.load(Relaxed) == 0).then_some(Ok(())),
            };
            let outcome = match outcome {
                Some(outcome) => outcome,
                None => {
                    std::pin::Pin::new(&mut connection).graceful_shutdown();
                    (&mut connection).await
                }
            };
            drop(connection);
            if !outcome.is_err_and(|error| error.is_user()) {
                let _ = set_socket_linger(&stream, None);
            }
            drop(permit);
        });
    }
}
