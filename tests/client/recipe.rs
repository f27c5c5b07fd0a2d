//! The manual's recipe for reqwest, word for word.

use http::{Request, Response};
use reqwest::{Body, Client, RequestBuilder, redirect::Policy};
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_idempotency::client::IdempotentRetryLayer;

pub(crate) struct Api(Client);

impl Api {
    pub(crate) fn new() -> reqwest::Result<Self> {
        // reqwest would follow a 301 with a GET, whose 200 passes for a success.
        let http = Client::builder().redirect(Policy::none());
        http.build().map(Self)
    }

    pub(crate) async fn send(&self, call: RequestBuilder) -> Result<reqwest::Response, BoxError> {
        let http = self.0.clone();
        let transport = service_fn(move |request: Request<Body>| {
            let http = http.clone();
            async move { http.execute(request.try_into()?).await.map(Response::from) }
        });
        let client = IdempotentRetryLayer::new().layer(transport);
        let response = client.oneshot(call.build()?.try_into()?).await?;
        Ok(response.map(Body::wrap).into())
    }
}
