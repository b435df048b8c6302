//! The loopback interface: its addresses, and setting it up in a new network namespace through netlink.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

/// It is the first interface of every namespace.
const INDEX: [u8; 4] = 1u32.to_ne_bytes();
const HEADER_BYTES: usize = size_of::<libc::nlmsghdr>();

/// Where a client on this host connects to a socket that listens at `address`.
pub fn way_to(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    address
}

/// Brings it up, with these addresses beside its own.
pub fn bring_up(addresses: impl IntoIterator<Item = IpAddr>) -> io::Result<()> {
    let kernel = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    // An `ifinfomsg`, whose last two words are the flags and which of them change.
    let up = (libc::IFF_UP as u32).to_ne_bytes();
    ask(&kernel, libc::RTM_SETLINK, &[&[0; 4], &INDEX, &up, &up])?;
    for address in addresses {
        let (family, bytes) = match address {
            IpAddr::V4(address) => (libc::AF_INET, address.octets().to_vec()),
            IpAddr::V6(address) => (libc::AF_INET6, address.octets().to_vec()),
        };
        // An `ifaddrmsg`, and one attribute.
        let about = [family as u8, 8 * bytes.len() as u8, libc::IFA_F_NODAD as u8, libc::RT_SCOPE_UNIVERSE];
        let attribute = [4 + bytes.len() as u16, libc::IFA_LOCAL].map(u16::to_ne_bytes).concat();
        ask(&kernel, libc::RTM_NEWADDR, &[&about, &INDEX, &attribute, &bytes])?;
    }
    Ok(())
}

fn ask(kernel: &OwnedFd, kind: u16, parts: &[&[u8]]) -> io::Result<()> {
    let (body, flags) = (parts.concat(), (libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE) as u16);
    let length = ((HEADER_BYTES + body.len()) as u32).to_ne_bytes();
    let message = [&length[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat();
    net::send(kernel, &message, SendFlags::empty())?;
    let mut answer = [0; HEADER_BYTES + 4];
    net::recv(kernel, &mut answer, RecvFlags::empty())?;
    let [.., a, b, c, d] = answer;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(-code)),
    }
}
