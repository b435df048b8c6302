//! The control socket against clients that are broken, silent, newer or someone else's.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use cuwake::abi::cuda::{State, Step};
use cuwake::abi::protocol::{Frame, Reply, Request};
use cuwake::os::runtime_dir::user_id;

use crate::rig::{PATIENCE, Rig, on_simulator, skip, wait_until};

pub fn connect(rig: &Rig) -> UnixStream {
    let socket =
        rig.files_left().into_iter().find(|path| path.extension().is_some_and(|kind| kind == "sock"));
    let stream = UnixStream::connect(socket.unwrap()).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

fn call(stream: &mut UnixStream, request: Request) -> Option<Reply> {
    request.encode().write(stream).ok()?;
    Reply::decode(Frame::read(stream).ok()?)
}

fn is_hung_up(mut stream: UnixStream) -> bool {
    stream
        .read_to_end(&mut Vec::new())
        .map_or_else(|error| error.kind() == std::io::ErrorKind::ConnectionReset, |_| true)
}

const LOCK: Request = Request::Step { step: Step::Lock { timeout_ms: 0 }, cpu_sharers: 1 };

#[test]
fn the_socket_is_private_and_goes_with_the_process() {
    on_simulator(|rig| {
        let subject = rig.subject("model");
        let mode = |path: &std::path::Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
        assert_eq!((mode(&rig.runtime_dir()), mode(&rig.files_left()[0])), (0o700, 0o600));
        subject.finish();
        assert!(rig.files_left().is_empty());

        drop(rig.subject("killed"));
        assert!(rig.statuses("").is_empty() && rig.files_left().is_empty());
    });
}

#[test]
fn another_user_is_turned_away_even_if_the_file_lets_them_in() {
    on_simulator(|rig| {
        if user_id() != 0 {
            return skip("root");
        }
        let _subject = rig.subject("model");
        for path in [rig.dir.path(), &rig.runtime_dir(), &rig.files_left()[0]] {
            fs::set_permissions(path, PermissionsExt::from_mode(0o777)).unwrap();
        }
        let mut stranger = std::thread::scope(|scope| {
            let as_nobody = || {
                // SAFETY: the raw call changes this thread alone, which then ends.
                assert_eq!(unsafe { libc::syscall(libc::SYS_setresuid, 65534, 65534, 65534) }, 0);
                connect(rig)
            };
            scope.spawn(as_nobody).join().unwrap()
        });
        assert_eq!(call(&mut stranger, Request::State), None);
        assert_eq!(call(&mut connect(rig), Request::State), Some(Reply::State(Ok(State::Running))));
    });
}

#[test]
fn malformed_and_silent_clients_harm_nothing() {
    on_simulator(|rig| {
        let mut subject = rig.subject("model");
        let descriptors = subject.descriptors().len();
        let oversized = b"CUWK\x01\0\x02\0\xff\xff\xff\xff";
        for bytes in [&b"GET / HTTP/1.1\r\n\r\n"[..], oversized, b"CUWK\x01"] {
            let mut stream = connect(rig);
            stream.write_all(bytes).unwrap();
            assert!(is_hung_up(stream));
        }
        let silent: Vec<_> = (0..100).map(|_| connect(rig)).collect();
        rig.cycle(&mut subject);
        assert!(silent.into_iter().all(is_hung_up));
        wait_until("their descriptors are closed", || subject.descriptors().len() == descriptors);
    });
}

#[test]
fn an_unknown_version_or_kind_is_answered_and_the_connection_goes_on() {
    on_simulator(|rig| {
        let _subject = rig.subject("model");
        let mut stream = connect(rig);
        for bytes in [b"CUWK\x02\0\x02\0\0\0\0\0", b"CUWK\x01\0\x63\0\0\0\0\0"] {
            stream.write_all(bytes).unwrap();
            assert_eq!(
                Reply::decode(Frame::read(&mut stream).unwrap()),
                Some(Reply::Unsupported { newest_version: 1 })
            );
        }
        assert_eq!(call(&mut stream, LOCK), Some(Reply::Busy), "a step needs a lease");
        assert_eq!(call(&mut stream, Request::State), Some(Reply::State(Ok(State::Running))));
    });
}

#[test]
fn a_lock_is_undone_when_its_lease_runs_out() {
    on_simulator(|rig| {
        let mut subject = rig.subject("model");
        let mut holder = connect(rig);
        assert_eq!(call(&mut holder, Request::Begin { wait_ms: 0, lease_ms: 60_000 }), Some(Reply::Done));
        assert_eq!(call(&mut holder, LOCK), Some(Reply::State(Ok(State::Locked))));
        assert_eq!(call(&mut connect(rig), Request::Begin { wait_ms: 0, lease_ms: 1 }), Some(Reply::Busy));
        std::thread::sleep(Duration::from_millis(50));
        assert_eq!(rig.state(&subject), "locked");

        assert_eq!(call(&mut holder, Request::Begin { wait_ms: 0, lease_ms: 20 }), Some(Reply::Done));
        subject.assert_intact();
    });
}

/// Well-framed messages with random contents, valid steps among them, which the lease must then make good.
#[test]
fn a_fuzzed_conversation_harms_nothing() {
    on_simulator(|rig| {
        let mut subject = rig.subject("model");
        let mut random = 0xf022_u64;
        let mut next = move |below: u64| {
            random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (random >> 33) % below
        };
        let mut answered = 0;
        for _ in 0..100 {
            let mut stream = connect(rig);
            for _ in 0..30 {
                // No lengths of 36, 68 and so on: a made-up device map would rightly lose the process.
                let length = [0, 4, 8, 8, next(32), 4096][next(6) as usize];
                let mut message = [
                    &b"CUWK"[..],
                    &[1 + u8::from(next(20) == 0), 0, next(11) as u8, 0],
                    &(length as u32).to_le_bytes(),
                ]
                .concat();
                message.extend((0..length).map(|_| next(256) as u8));
                answered +=
                    usize::from(stream.write_all(&message).and_then(|()| Frame::read(&mut stream)).is_ok());
            }
        }
        assert!(answered > 2500, "{answered}");
        wait_until("it is not locked", || rig.state(&subject) != "locked");
        rig.cuwake("restore model").success();
        subject.assert_intact();
    });
}
