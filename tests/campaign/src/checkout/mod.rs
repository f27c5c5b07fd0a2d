//! The resumable checkout in `shop/`: the world outside its processes, and what must hold there.

mod director;
mod interruptions;
#[path = "../../shop/point.rs"]
mod point;
pub(crate) mod provider;
pub(crate) mod unattended;
pub(crate) mod verdict;

use axum::Router;
use tokio::{net::TcpListener, runtime::Handle, task::JoinHandle};

/// A mock on a free loopback port, until it is dropped.
struct Server {
    url: String,
    task: JoinHandle<std::io::Result<()>>,
}

impl Server {
    fn start(runtime: &Handle, app: Router) -> Self {
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            task: runtime.spawn(axum::serve(listener, app).into_future()),
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.task.abort();
    }
}
