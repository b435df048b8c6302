//! An S3 bucket in memory, on the loopback address, whose requests a test can make fail.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::rig::Rig;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Get,
    Put,
    List,
    Delete,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// An HTTP status, and S3's code for it.
    Answer(u16, &'static str),
    Reset,
    /// The answer ends in the middle of its body.
    CutShort,
    Silence,
}

/// Gets the call, and its key or prefix.
type Rule = Box<dyn FnMut(Call, &str) -> Option<Fault> + Send>;

#[derive(Default)]
struct State {
    objects: BTreeMap<String, Vec<u8>>,
    rule: Option<Rule>,
}

pub struct Bucket(Arc<Mutex<State>>);

impl Bucket {
    /// It becomes the rig's store.
    pub fn start(rig: &Rig) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        crate::s3::point_at(rig, listener.local_addr().unwrap().port());
        rig.set("CUWAKE_STORE", "s3://models");
        let state = Arc::<Mutex<State>>::default();
        let bucket = Self(state.clone());
        thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                let state = state.clone();
                thread::spawn(move || answer(&connection, &state));
            }
        });
        bucket
    }

    pub fn fail(&self, rule: impl FnMut(Call, &str) -> Option<Fault> + Send + 'static) {
        self.0.lock().unwrap().rule = Some(Box::new(rule));
    }

    pub fn keys(&self) -> Vec<String> {
        self.0.lock().unwrap().objects.keys().cloned().collect()
    }
}

fn between<'a>(text: &'a str, start: &str, end: char) -> Option<&'a str> {
    text.split_once(start)?.1.split(end).next()
}

fn read_request(connection: &TcpStream) -> io::Result<(Call, String, Vec<u8>)> {
    let (mut reader, mut head) = (BufReader::new(connection), String::new());
    while !head.ends_with("\r\n\r\n") {
        if reader.read_line(&mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let mut body = vec![0; between(&head, "content-length: ", '\r').map_or(0, |it| it.parse().unwrap())];
    reader.read_exact(&mut body)?;
    let rest = between(&head, " /models", ' ').unwrap().replace("%2F", "/");
    let (call, key) = match (head.split(' ').next().unwrap(), between(&rest, "prefix=", '&')) {
        ("GET", Some(prefix)) => (Call::List, prefix),
        ("GET", None) => (Call::Get, &rest[1..]),
        ("PUT", _) => (Call::Put, &rest[1..]),
        _ => (Call::Delete, between(str::from_utf8(&body).unwrap(), "<Key>", '<').unwrap()),
    };
    Ok((call, key.to_owned(), body))
}

fn error(status: u16, code: &str) -> (u16, Vec<u8>) {
    (status, format!("<Error><Code>{code}</Code></Error>").into())
}

fn perform(objects: &mut BTreeMap<String, Vec<u8>>, call: Call, key: &str, body: Vec<u8>) -> (u16, Vec<u8>) {
    match call {
        Call::Get => objects.get(key).map_or(error(404, "NoSuchKey"), |bytes| (200, bytes.clone())),
        Call::Put => {
            objects.insert(key.to_owned(), body);
            (200, Vec::new())
        }
        Call::List => {
            let mut listing = "<ListBucketResult>".to_owned();
            for (name, bytes) in objects.iter().filter(|(name, _)| name.starts_with(key)) {
                listing += &format!("<Contents><Key>{name}</Key><Size>{}</Size>", bytes.len());
                listing += "<LastModified>2020-01-01T00:00:00Z</LastModified></Contents>";
            }
            (200, (listing + "</ListBucketResult>").into())
        }
        Call::Delete => {
            objects.remove(key);
            (200, format!("<DeleteResult><Deleted><Key>{key}</Key></Deleted></DeleteResult>").into())
        }
    }
}

/// One request for each connection.
fn answer(mut connection: &TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let (call, key, body) = read_request(connection)?;
    let fault = state.lock().unwrap().rule.as_mut().and_then(|rule| rule(call, &key));
    let (status, body) = match fault {
        Some(Fault::Answer(status, code)) => error(status, code),
        Some(Fault::Reset) => {
            return Ok(rustix::net::sockopt::set_socket_linger(connection, Some(Default::default()))?);
        }
        Some(Fault::Silence) => return connection.read(&mut [0]).map(drop),
        Some(Fault::CutShort) | None => perform(&mut state.lock().unwrap().objects, call, &key, body),
    };
    let head = format!(
        "HTTP/1.1 {status} \r\nConnection: close\r\nContent-Length: {}\r\nETag: \"1\"\r\n\
         Last-Modified: Wed, 01 Jan 2020 00:00:00 GMT\r\n\r\n",
        body.len()
    );
    let sent = if matches!(fault, Some(Fault::CutShort)) { body.len() / 2 } else { body.len() };
    connection.write_all(&[head.as_bytes(), &body[..sent]].concat())
}
