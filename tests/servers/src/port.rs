use std::{
    hash::{BuildHasher, RandomState},
    io,
    net::{Ipv4Addr, SocketAddr, UdpSocket},
};

use tokio::net::TcpSocket;

/// A loopback TCP port that no other test takes while this value lives, even between restarts.
#[derive(Debug)]
pub struct Port {
    address: SocketAddr,
    /// The UDP port of the same number is the lock, shared by every test process.
    _lock: UdpSocket,
}

impl Port {
    /// Reserves a port below the range that the kernel gives to outgoing connections.
    pub fn reserve() -> Self {
        (0..1000)
            .map(|attempt| 12_000 + (RandomState::new().hash_one(attempt) % 20_000) as u16)
            .find_map(|number| Self::lock(number).ok())
            .expect("no free loopback port")
    }

    /// The port's number.
    pub fn number(&self) -> u16 {
        self.address.port()
    }

    /// The port on 127.0.0.1.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// `url` with this port in place of `upstream`.
    pub(crate) fn in_place_of(&self, upstream: u16, url: &str) -> String {
        let upstream = format!("127.0.0.1:{upstream}");
        assert!(url.contains(&upstream), "the URL is not the upstream's");
        url.replace(&upstream, &self.address.to_string())
    }

    fn lock(number: u16) -> io::Result<Self> {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, number));
        let _lock = UdpSocket::bind(address)?;
        // The probe does not listen: a child forked just now would keep a listener open.
        let probe = TcpSocket::new_v4()?;
        probe.set_reuseaddr(true)?;
        probe.bind(address)?;
        Ok(Self { address, _lock })
    }
}
