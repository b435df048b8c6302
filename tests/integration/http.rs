//! A plain HTTP client with a connection for each request, so that a test decides when it reads and hangs up.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use crate::rig::PATIENCE;

pub struct Answer {
    pub status: u16,
    /// In lower case.
    pub head: String,
    reader: BufReader<TcpStream>,
}

pub fn send(address: SocketAddr, line: &str, headers: &str, body: &[u8]) -> io::Result<TcpStream> {
    send_to_host(address, "front", line, headers, body)
}

pub fn send_to_host(
    address: SocketAddr,
    host: &str,
    line: &str,
    headers: &str,
    body: &[u8],
) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(2 * PATIENCE))?;
    let is_sized = headers.contains("Content-Length") || headers.contains("Transfer-Encoding");
    let length = if is_sized { String::new() } else { format!("Content-Length: {}\r\n", body.len()) };
    let head = format!("{line} HTTP/1.1\r\nHost: {host}\r\n{headers}{length}\r\n");
    stream.write_all(&[head.as_bytes(), body].concat()).map(|()| stream)
}

#[track_caller]
pub fn get(address: SocketAddr, path: &str) -> (u16, String) {
    let answer = send(address, &format!("GET {path}"), "", b"").and_then(Answer::on).unwrap();
    (answer.status, answer.text().unwrap())
}

impl Answer {
    pub fn on(stream: TcpStream) -> io::Result<Self> {
        let (mut reader, mut head) = (BufReader::new(stream), String::new());
        while !head.ends_with("\r\n\r\n") {
            if reader.read_line(&mut head)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(Self { status: head[9..12].parse().unwrap(), head: head.to_lowercase(), reader })
    }

    /// The next piece of a chunked body, or `None` at its proper end.
    pub fn chunk(&mut self) -> io::Result<Option<String>> {
        let mut line = String::new();
        self.reader.read_line(&mut line)?;
        let length = usize::from_str_radix(line.trim(), 16).map_err(|_| io::ErrorKind::UnexpectedEof)?;
        Ok(Some(self.take(length + 2)?[..length].to_owned()).filter(|_| length > 0))
    }

    /// The rest of the body. One that is cut short is an error.
    pub fn text(mut self) -> io::Result<String> {
        match self.head.lines().find_map(|line| line.strip_prefix("content-length:")?.trim().parse().ok()) {
            Some(length) => self.take(length),
            None => std::iter::from_fn(|| self.chunk().transpose()).collect(),
        }
    }

    fn take(&mut self, length: usize) -> io::Result<String> {
        let mut bytes = vec![0; length];
        self.reader.read_exact(&mut bytes)?;
        Ok(String::from_utf8(bytes).unwrap())
    }
}
