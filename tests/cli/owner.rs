//! A request whose handler is running, and answers when the test says so.

use std::{convert::Infallible, future, net::SocketAddr, sync::Arc};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinHandle,
};
use tower::{Layer, ServiceExt, service_fn};
use tower_idempotency::{
    IDEMPOTENCY_KEY, IdempotencyLayer, Scope, Store,
    store::{Caller, ScopedKey, StorageKey},
};

use crate::fixture::HOUR;

/// If it is dropped, its handler runs on for ever.
pub(crate) struct Owner {
    pub(crate) id: StorageKey,
    status: oneshot::Sender<u16>,
    request: JoinHandle<()>,
}

impl Owner {
    pub(crate) async fn start(
        store: Arc<dyn Store>,
        key: &ScopedKey,
        options: fn(IdempotencyLayer) -> IdempotencyLayer,
    ) -> Self {
        let mut request = Request::post("/orders").header(IDEMPOTENCY_KEY, key.key());
        let caller = key.caller().value().to_owned();
        let scope = match key.caller() {
            Caller::Global => Scope::global(),
            Caller::Ip(ip) => {
                request = request.extension(SocketAddr::new(ip.parse().unwrap(), 1));
                Scope::ip()
            }
            _ => Scope::user(move |_| Some(caller.clone())),
        };
        // So long that no renewal comes between a test's steps.
        let layer = IdempotencyLayer::new(store, scope).lock_timeout(10 * HOUR);
        let layer = options(layer.namespace(key.namespace()).store_timeout(HOUR));

        let (started, mut starts) = mpsc::unbounded_channel();
        let handler = service_fn(move |_| {
            let (sender, status) = oneshot::channel::<u16>();
            started.send(sender).unwrap();
            async {
                let Ok(status) = status.await else {
                    return future::pending().await;
                };
                let response = Response::builder().status(status);
                Ok::<_, Infallible>(response.body(Full::<Bytes>::default()).unwrap())
            }
        });
        let request = request.body(Full::<Bytes>::default()).unwrap();
        let request = tokio::spawn(async move {
            let response = layer.layer(handler).oneshot(request).await.unwrap();
            response.into_body().collect().await.unwrap();
            layer.drain().await;
        });
        Self {
            id: key.storage_key(),
            status: starts.recv().await.expect("the handler starts"),
            request,
        }
    }

    /// Returns once the layer has done all that it will with the answer.
    pub(crate) async fn answer(self, status: u16) {
        self.status.send(status).unwrap();
        self.request.await.unwrap();
    }
}
