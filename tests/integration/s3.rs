//! A real S3 server, SeaweedFS, on the loopback address and with keys of its own.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use crate::port::free_port;
use crate::rig::{Rig, Running, skip, wait_until};

/// Gives the rig's commands an S3 server on this port, and keys that are good for nothing else.
pub fn point_at(rig: &Rig, port: u16) {
    rig.set("AWS_ACCESS_KEY_ID", "test")
        .set("AWS_SECRET_ACCESS_KEY", "secret")
        .set("AWS_REGION", "us-east-1");
    rig.set("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{port}")).set("AWS_ALLOW_HTTP", "true");
    rig.set("NO_PROXY", "127.0.0.1").set("no_proxy", "127.0.0.1");
}

pub struct Server<'a> {
    rig: &'a Rig,
    weed: PathBuf,
    /// For HTTP and gRPC, of the master, the volume server, the filer and S3.
    ports: [u16; 8],
    running: Option<Running>,
}

impl<'a> Server<'a> {
    /// It has a bucket `models`, and the rig's commands are pointed at it.
    pub fn start(rig: &'a Rig) -> Option<Self> {
        let Some(weed) = env::var_os("TEST_WEED") else {
            skip("TEST_WEED, the path of SeaweedFS's `weed`");
            return None;
        };
        let ports = [(); 8].map(|()| free_port());
        let keys = r#"{"identities":[{"name":"test","credentials":[{"accessKey":"test","secretKey":"secret"}],"actions":["Admin","Read","Write","List"]}]}"#;
        fs::create_dir(rig.dir.path().join("weed")).unwrap();
        fs::write(rig.dir.path().join("keys.json"), keys).unwrap();
        point_at(rig, ports[6]);
        let mut server = Self { rig, weed: weed.into(), ports, running: None };
        server.resume();
        Some(server)
    }

    pub fn stop(&mut self) {
        self.running = None;
    }

    pub fn resume(&mut self) {
        let mut weed = Command::new(&self.weed);
        weed.current_dir(self.rig.dir.path()).args([
            "server",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-dir=weed",
            "-s3",
            "-s3.config=keys.json",
        ]);
        weed.args([
            "-master.volumeSizeLimitMB=256",
            "-volume.max=0",
            "-master.telemetry=false",
            "-s3.port.iceberg=0",
        ]);
        let flags = ["master", "volume", "filer", "s3"]
            .into_iter()
            .flat_map(|part| [format!("-{part}.port"), format!("-{part}.port.grpc")]);
        self.running = Some(Running::start(
            weed.args(flags.zip(self.ports).map(|(flag, port)| format!("{flag}={port}"))),
        ));
        // The filer makes the bucket with its first file, which it takes once the volumes are there.
        let put = || {
            let mut filer = TcpStream::connect(("127.0.0.1", self.ports[4]))?;
            filer.write_all(b"PUT /buckets/models/ready HTTP/1.0\r\nContent-Length: 1\r\n\r\n.")?;
            let mut answer = String::new();
            filer.read_to_string(&mut answer).map(|_| answer.contains(" 201 "))
        };
        wait_until("the S3 server is up", || {
            std::thread::sleep(std::time::Duration::from_millis(100));
            TcpStream::connect(("127.0.0.1", self.ports[6])).is_ok() && put().is_ok_and(|is_stored| is_stored)
        });
    }
}
