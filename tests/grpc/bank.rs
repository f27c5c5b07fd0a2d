//! A tonic service and its client, written out as `tonic-build` would, so that no `protoc` is needed.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    task::{Context, Poll},
};

use futures_util::{Stream, StreamExt, future::BoxFuture, stream};
use http::uri::PathAndQuery;
use tokio::sync::{Notify, Semaphore};
use tonic::{
    Code, Request, Response, Status, Streaming, body::Body, codegen::StdError,
    server::NamedService, transport::Channel,
};
use tonic_prost::ProstCodec;
use tower::{Service, service_fn};
use tower_idempotency::ReleaseKey;

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Charge {
    #[prost(uint32, tag = "1")]
    pub(crate) amount: u32,
    /// The status to fail with.
    #[prost(int32, tag = "2")]
    pub(crate) fail_with: i32,
    /// Whether to wait for `Bank::resume`.
    #[prost(bool, tag = "3")]
    pub(crate) pause: bool,
    /// Whether its failure releases the key.
    #[prost(bool, tag = "4")]
    pub(crate) release: bool,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Receipt {
    #[prost(uint32, tag = "1")]
    pub(crate) start: u32,
}

#[derive(Clone)]
pub(crate) struct Bank {
    starts: Arc<AtomicU32>,
    pub(crate) paused: Arc<Notify>,
    resumed: Arc<Semaphore>,
}

impl Bank {
    pub(crate) fn new() -> Self {
        Self {
            starts: Arc::default(),
            paused: Arc::default(),
            resumed: Arc::new(Semaphore::new(0)),
        }
    }

    pub(crate) fn starts(&self) -> u32 {
        self.starts.load(SeqCst)
    }

    pub(crate) fn resume(&self) {
        self.resumed.add_permits(1);
    }

    fn start(&self) -> Receipt {
        let start = self.starts.fetch_add(1, SeqCst) + 1;
        Receipt { start }
    }

    async fn charge(self, charge: Charge) -> Result<Response<Receipt>, Status> {
        let receipt = self.start();
        if charge.pause {
            self.paused.notify_one();
            drop(self.resumed.acquire().await);
        }
        if charge.fail_with != 0 {
            let message = format!("refusé {}", receipt.start);
            let status = Status::with_details(charge.fail_with.into(), message, "why".into());
            return Err(if charge.release {
                ReleaseKey.with_status(status)
            } else {
                status
            });
        }
        let mut response = Response::new(receipt);
        response
            .metadata_mut()
            .insert("branch", "north".parse().unwrap());
        Ok(response)
    }
}

impl NamedService for Bank {
    const NAME: &str = "test.Bank";
}

impl<B> Service<http::Request<B>> for Bank
where
    B: http_body::Body<Error: Into<StdError> + Send> + Send + 'static,
{
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<B>) -> Self::Future {
        let bank = self.clone();
        let mut grpc = tonic::server::Grpc::new(ProstCodec::<Receipt, Charge>::default());
        Box::pin(async move {
            if request.uri().path().ends_with("/Charge") {
                let charge = |call: Request<Charge>| bank.clone().charge(call.into_inner());
                return Ok(grpc.unary(service_fn(charge), request).await);
            }
            // A receipt for each charge, then a failure in the trailers.
            let batch = service_fn(|call: Request<Streaming<Charge>>| {
                let receipt = bank.start();
                let receipts = call.into_inner().map(move |_| Ok(receipt.clone()));
                let end = stream::iter([Err(Status::new(Code::ResourceExhausted, "no more"))]);
                std::future::ready(Ok(Response::new(receipts.chain(end))))
            });
            Ok(grpc.streaming(batch, request).await)
        })
    }
}

#[derive(Clone)]
pub(crate) struct Client(pub(crate) tonic::client::Grpc<Channel>);

impl Client {
    pub(crate) async fn charge(&self, call: Request<Charge>) -> Result<Response<Receipt>, Status> {
        let mut grpc = self.0.clone();
        grpc.ready().await.unwrap();
        let path = PathAndQuery::from_static("/test.Bank/Charge");
        grpc.unary(call, path, ProstCodec::default()).await
    }

    pub(crate) async fn batch(
        &self,
        call: Request<impl Stream<Item = Charge> + Send + 'static>,
    ) -> Result<Response<Streaming<Receipt>>, Status> {
        let mut grpc = self.0.clone();
        grpc.ready().await.unwrap();
        let path = PathAndQuery::from_static("/test.Bank/Batch");
        grpc.streaming(call, path, ProstCodec::default()).await
    }
}
