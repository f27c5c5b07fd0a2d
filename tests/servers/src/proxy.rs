use std::{
    io,
    net::Ipv4Addr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU16, AtomicU64, Ordering},
    },
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    runtime::{Builder, Runtime},
    sync::{mpsc, watch},
    time::{Instant, sleep_until},
};

use crate::Port;

/// What a [`Proxy`] does with traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProxyMode {
    /// Passes everything on.
    Forward,
    /// Closes every connection at once, old and new.
    Refuse,
    /// Passes requests on and discards replies. A connection that lost one stays open and silent
    /// until the mode changes, and is then closed.
    SwallowReplies,
}

/// A TCP proxy to a loopback port. It runs on a thread of its own, whatever the test's runtime does.
#[derive(Debug)]
pub struct Proxy {
    shared: Arc<Shared>,
    runtime: Option<Runtime>,
    port: Port,
}

#[derive(Debug)]
struct Shared {
    upstream: AtomicU16,
    mode: watch::Sender<ProxyMode>,
    cuts: watch::Sender<()>,
    silences: watch::Sender<()>,
    round_trips: AtomicU64,
    bytes: AtomicU64,
    delay_micros: AtomicU64,
    /// Zero for no limit.
    bytes_per_second: AtomicU64,
    edit: OnceLock<fn(&mut [u8])>,
}

impl Proxy {
    /// Starts forwarding to the port `upstream`.
    pub fn start(upstream: u16) -> Self {
        let port = Port::reserve();
        let listener = std::net::TcpListener::bind(port.address()).expect("the proxy's port");
        listener.set_nonblocking(true).expect("a listener");
        let shared = Arc::new(Shared {
            upstream: upstream.into(),
            mode: watch::Sender::new(ProxyMode::Forward),
            cuts: watch::Sender::new(()),
            silences: watch::Sender::new(()),
            round_trips: 0.into(),
            bytes: 0.into(),
            delay_micros: 0.into(),
            bytes_per_second: 0.into(),
            edit: OnceLock::new(),
        });
        let mut builder = Builder::new_multi_thread();
        let runtime = (builder.worker_threads(1).enable_all().build()).expect("a runtime");
        runtime.spawn(accept(listener, shared.clone()));
        Self {
            shared,
            runtime: Some(runtime),
            port,
        }
    }

    /// The proxy's port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// The upstream server's `url`, changed to go through the proxy.
    pub fn reroute(&self, url: &str) -> String {
        let upstream = self.shared.upstream.load(Ordering::SeqCst);
        self.port.in_place_of(upstream, url)
    }

    /// Sends new connections to another port, as a changed DNS name does.
    pub fn set_upstream(&self, upstream: u16) {
        self.shared.upstream.store(upstream, Ordering::SeqCst);
    }

    /// Changes what happens to traffic from now on.
    pub fn set_mode(&self, mode: ProxyMode) {
        self.shared.mode.send_replace(mode);
    }

    /// Closes the connections that are open now.
    pub fn cut(&self) {
        self.shared.cuts.send_replace(());
    }

    /// Makes the connections that are open now pass nothing on, for good, and closes neither end.
    pub fn silence(&self) {
        self.shared.silences.send_replace(());
    }

    /// Holds each request back this long, as a distant server would.
    pub fn delay_requests(&self, delay: Duration) {
        (self.shared.delay_micros).store(delay.as_micros() as u64, Ordering::SeqCst);
    }

    /// Passes each connection's requests on no faster than this.
    pub fn limit_requests(&self, bytes_per_second: u64) {
        (self.shared.bytes_per_second).store(bytes_per_second, Ordering::SeqCst);
    }

    /// Lets `edit` change each piece of a request, as it was read.
    pub fn edit_requests(&self, edit: fn(&mut [u8])) {
        self.shared.edit.set(edit).expect("no earlier edit");
    }

    /// How many times the server has answered, swallowed replies included. Reads with no request
    /// between them count once.
    pub fn round_trips(&self) -> u64 {
        self.shared.round_trips.load(Ordering::SeqCst)
    }

    /// How many bytes the clients and the server have sent, together.
    pub fn bytes(&self) -> u64 {
        self.shared.bytes.load(Ordering::SeqCst)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        // Unlike a plain drop, this is allowed inside another runtime.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

async fn accept(listener: std::net::TcpListener, shared: Arc<Shared>) -> io::Result<()> {
    let listener = TcpListener::from_std(listener)?;
    loop {
        let (client, _) = listener.accept().await?;
        let shared = shared.clone();
        let (mut cuts, mut mode) = (shared.cuts.subscribe(), shared.mode.subscribe());
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = cuts.changed() => {}
                _ = mode.wait_for(|mode| *mode == ProxyMode::Refuse) => {}
                _ = relay(client, &shared) => {}
            }
        });
    }
}

async fn relay(mut client: TcpStream, shared: &Shared) -> io::Result<()> {
    let upstream = (Ipv4Addr::LOCALHOST, shared.upstream.load(Ordering::SeqCst));
    let mut server = TcpStream::connect(upstream).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let unanswered = AtomicU64::new(0);
    let mut silences = shared.silences.subscribe();
    tokio::select! {
        biased;
        _ = silences.changed() => std::future::pending().await,
        result = pass_requests(from_client, to_server, &unanswered, shared) => result,
        result = pass_replies(from_server, to_client, &unanswered, shared) => result,
    }
}

async fn pass_requests(
    mut client: ReadHalf<'_>,
    mut server: WriteHalf<'_>,
    unanswered: &AtomicU64,
    shared: &Shared,
) -> io::Result<()> {
    let (sender, mut on_the_way) = mpsc::channel(1024);
    let read = async move {
        let (mut buffer, mut link_is_free) = (vec![0; 4 * 1024], Instant::now());
        while let length @ 1.. = client.read(&mut buffer).await? {
            unanswered.store(1, Ordering::SeqCst);
            shared.bytes.fetch_add(length as u64, Ordering::SeqCst);
            if let Some(edit) = shared.edit.get() {
                edit(&mut buffer[..length]);
            }
            let rate = shared.bytes_per_second.load(Ordering::SeqCst);
            let busy = (length as u64 * 1_000_000).checked_div(rate).unwrap_or(0);
            link_is_free = link_is_free.max(Instant::now()) + Duration::from_micros(busy);
            let delay = Duration::from_micros(shared.delay_micros.load(Ordering::SeqCst));
            let _ = (sender.send((link_is_free + delay, buffer[..length].to_vec()))).await;
        }
        Ok(())
    };
    let write = async {
        while let Some((arrival, bytes)) = on_the_way.recv().await {
            if arrival > Instant::now() {
                sleep_until(arrival).await;
            }
            server.write_all(&bytes).await?;
        }
        Ok(())
    };
    tokio::try_join!(read, write).map(drop)
}

async fn pass_replies(
    mut server: ReadHalf<'_>,
    mut client: WriteHalf<'_>,
    unanswered: &AtomicU64,
    shared: &Shared,
) -> io::Result<()> {
    let mut buffer = vec![0; 16 * 1024];
    let mut mode = shared.mode.subscribe();
    let swallows = |mode: &ProxyMode| *mode == ProxyMode::SwallowReplies;
    while let length @ 1.. = server.read(&mut buffer).await? {
        let swallowed = swallows(&mode.borrow());
        (shared.round_trips).fetch_add(unanswered.swap(0, Ordering::SeqCst), Ordering::SeqCst);
        shared.bytes.fetch_add(length as u64, Ordering::SeqCst);
        if swallowed {
            // After a gap in the stream, later replies would be taken for earlier ones.
            let _ = mode.wait_for(|mode| !swallows(mode)).await;
            break;
        }
        client.write_all(&buffer[..length]).await?;
    }
    Ok(())
}
