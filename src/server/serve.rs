//! A request from its body to its response: what goes into the engine, and what its answer means.

use std::sync::Arc;

use http::{Request, Response, request};
use http_body::Body;
use tokio::sync::oneshot;
use tower::{BoxError, Service};

use super::{
    body::{Buffered, RequestBody, ResponseBody},
    detached::detached,
    extension::Idempotency,
    handler::Handler,
    identify::{Route, identify},
    options::Options,
    rejection::Rejection,
    reply::{Reply, receive},
    respond::{Protocol, reject, replay},
    telemetry::Report,
};
use crate::{
    engine::{self, Answer, Ran},
    protocol::ErrorCode,
    store::{Fingerprint, ScopedKey},
};

/// Dropping the future stops a request with a key only until its claim is sent.
pub(super) async fn serve<S, ReqBody, ResBody>(
    options: Arc<Options>,
    report: Report,
    mut inner: S,
    head: Box<request::Parts>,
    body: ReqBody,
    route: Route,
) -> Result<Response<ResponseBody<ResBody>>, S::Error>
where
    S: Service<Request<RequestBody<ReqBody>>, Response = Response<ResBody>> + Send + 'static,
    S::Future: Send,
    S::Error: Send,
    ReqBody: Body<Error: Into<BoxError>> + Send + 'static,
    ResBody: Body<Error: Into<BoxError>> + Send + 'static,
{
    let protocol = Protocol::of(&head.headers);
    let (body, key) = match read(&options, protocol, &head, body, route).await {
        Ok(read) => read,
        Err(rejection) => {
            report.finish(rejection.code().as_str());
            return Ok(reject(&options, protocol, &rejection));
        }
    };
    // Under a clone of the layer, such a request is covered by that one's key and transaction.
    if key.is_none() && head.extensions.get::<Idempotency>().is_some() {
        report.finish("unkeyed");
        let response = inner.call(Request::from_parts(*head, body)).await?;
        return Ok(response.map(ResponseBody::untouched));
    }
    if let Some((key, _)) = key.as_ref().filter(|_| !report.span.is_disabled()) {
        report.span.record("key", key.key());
    }

    let has_key = key.is_some();
    let (client, early) = oneshot::channel();
    let work = async move {
        let mut handler = Handler {
            options: &options,
            span: &report.span,
            call: Some((inner, head, body)),
            client: Some(client),
            reply: None,
        };
        let answer = engine::run(&options.engine, key, &mut handler).await;
        let (reply, outcome) = translate(&options, answer, handler.reply)?;
        report.finish(outcome);
        Some(match reply {
            Reply::Response(response) => Ok(Ok(response)),
            Reply::Rejection(rejection) => Ok(Ok(reject(&options, protocol, &rejection))),
            Reply::Error(error) => Ok(Err(error)),
            Reply::Panic(payload) => Err(payload),
            Reply::Stream(writer, last) => {
                writer.finish(last);
                return None;
            }
        })
    };
    // A request without a key has no record to protect, and ends when its client leaves.
    receive(detached(work, early, has_key).await)
}

/// Buffers the body if it bears on the key or the fingerprint.
async fn read<B: Body<Error: Into<BoxError>>>(
    options: &Arc<Options>,
    protocol: Protocol,
    head: &request::Parts,
    body: B,
    route: Route,
) -> Result<(RequestBody<B>, Option<(ScopedKey, Fingerprint)>), Rejection> {
    let key = match route {
        Route::Keyed(key) => Some(key),
        Route::KeyMayBeInBody => None,
        Route::Refused(rejection) => return Err(rejection),
        Route::PassThrough => {
            return Ok((RequestBody::untouched(body), None));
        }
    };
    let limits = match protocol {
        Protocol::Http => options.read_limits(),
        #[cfg(feature = "grpc")]
        Protocol::Grpc => super::body::ReadLimits {
            timeouts: super::grpc::READ_TIMEOUTS,
            ..options.read_limits()
        },
    };
    let length = super::body::content_length(&head.headers);
    let body = Buffered::read(body, length, &limits).await?;
    let key = identify(options, head, &body.data, key).await?;
    Ok((RequestBody::buffered(body), key))
}

/// What the client gets, and the outcome to report. `own` is what the handler gave, if it ran.
fn translate<B, E>(
    options: &Options,
    answer: Answer,
    own: Option<Reply<B, E>>,
) -> Option<(Reply<B, E>, &'static str)> {
    let rejected = |rejection: Rejection| {
        let outcome = rejection.code().as_str();
        (Reply::Rejection(rejection), outcome)
    };
    Some(match (answer, own) {
        (Answer::Ran(_), Some(Reply::Rejection(rejection))) => rejected(rejection),
        (Answer::Ran(Ran::Unprotected), Some(own)) => (own, "unprotected"),
        (Answer::Ran(Ran::WithoutKey), Some(own)) => (own, "unkeyed"),
        (_, Some(own @ (Reply::Error(_) | Reply::Panic(_)))) => {
            (own, ErrorCode::HandlerFailed.as_str())
        }
        (Answer::Ran(Ran::Released), Some(own)) => (own, "released"),
        (Answer::Ran(Ran::Stored), Some(own)) => (own, "executed"),
        (Answer::Ran(_), None) => rejected(Rejection::new(ErrorCode::HandlerFailed)),
        (Answer::Refused(code), Some(stream @ Reply::Stream(..))) => (stream, code.as_str()),
        (Answer::Refused(code), _) => rejected(Rejection::new(code)),
        (Answer::Replay(payload), _) => (replay(options, payload))
            .map_or_else(rejected, |response| (Reply::Response(response), "replayed")),
        (Answer::Cancelled, _) => return None,
    })
}
