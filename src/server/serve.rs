//! A request from its body to its response: what goes into the engine, and what its answer means.

use std::{panic, sync::Arc};

use http::{Request, Response, request};
use http_body::Body;
use tokio::sync::oneshot;
use tower::{BoxError, Service};

use super::{
    body::{Buffered, Charge, RequestBody, ResponseBody},
    detached::detached,
    extension::Idempotency,
    handler::Handler,
    identify::{Disposition, identify},
    options::Options,
    rejection::Rejection,
    reply::Reply,
    respond::{Protocol, reject, replay},
};
use crate::{
    engine::{self, Answer, Identity, Ran, Report},
    protocol::ErrorCode,
};

/// If the future is dropped, a claim that is with the store and a handler that has started go on. A
/// request that is waiting, or has no key, stops.
pub(super) async fn serve<S, ReqBody, ResBody>(
    options: Arc<Options>,
    report: Report,
    mut inner: S,
    head: Box<request::Parts>,
    body: ReqBody,
    disposition: Disposition,
) -> Result<Response<ResponseBody<ResBody>>, S::Error>
where
    S: Service<Request<RequestBody<ReqBody>>, Response = Response<ResBody>> + Send + 'static,
    S::Future: Send,
    S::Error: Send,
    ReqBody: Body<Error: Into<BoxError>> + Send + 'static,
    ResBody: Body<Error: Into<BoxError>> + Send + 'static,
{
    let protocol = Protocol::of(&head.headers);
    let (body, key, charge) = match read(&options, protocol, &head, body, disposition).await {
        Ok(read) => read,
        Err(rejection) => {
            report.finish(rejection.code().as_str());
            return Ok(reject(&options, protocol, rejection));
        }
    };
    // Under a clone of the layer, such a request is covered by that one's key and transaction.
    if key.is_none() && head.extensions.get::<Idempotency>().is_some() {
        report.finish("unkeyed");
        let response = inner.call(Request::from_parts(*head, body)).await?;
        return Ok(response.map(ResponseBody::untouched));
    }
    if let Some(identity) = &key {
        report.record_key(&identity.key);
    }

    let has_key = key.is_some();
    let (client, early) = oneshot::channel();
    let work = async move {
        // A handler usually keeps the bytes that it has read, so they count until it has ended.
        let _charge = charge;
        let mut handler = Handler {
            options: &options,
            report: &report,
            call: Some((inner, head, body)),
            client: Some(client),
            reply: None,
        };
        let answer = engine::run(&options.engine, key, &mut handler).await;
        let (reply, outcome) = translate(&options, answer, handler.reply)?;
        report.finish(outcome);
        Some(match reply {
            Reply::Response(response) => Ok(Ok(response)),
            Reply::Rejection(rejection) => Ok(Ok(reject(&options, protocol, rejection))),
            Reply::Error(error) => Ok(Err(error)),
            Reply::Panic(payload) => Err(payload),
            Reply::Stream(writer, last) => {
                writer.finish(last);
                return None;
            }
        })
    };
    // A request without a key has no record to protect, and ends when its client leaves.
    let delivery = detached(work, early, has_key).await;
    // A panic reaches the caller as it would without the layer.
    delivery.unwrap_or_else(|payload| panic::resume_unwind(payload))
}

/// A body, its key if it has one, and its part of the budget.
type Read<B> = (RequestBody<B>, Option<Identity>, Option<Charge>);

/// Buffers the body if it bears on the key or the fingerprint.
async fn read<B: Body<Error: Into<BoxError>>>(
    options: &Arc<Options>,
    protocol: Protocol,
    head: &request::Parts,
    body: B,
    disposition: Disposition,
) -> Result<Read<B>, Rejection> {
    // The original's body says when it is read or dropped, which shows whether it is this one.
    let outer = head.extensions.get::<Idempotency>();
    let is_unread = || outer.is_some_and(|outer| outer.original.is_intact());
    let was_unread = is_unread();
    let key = match disposition {
        Disposition::UnderAnotherLayer => {
            drop(body);
            let mut rejection = Rejection::misconfigured(
                "two `IdempotencyLayer`s with different options met one request, so the inner \
                 one's would be ignored: apply one layer to each route, with `route_layer` or on \
                 the method router, rather than one to the router and another to the route",
            );
            rejection.frees_outer_key = was_unread && !is_unread();
            return Err(rejection);
        }
        Disposition::Keyed(key) => Some(key),
        Disposition::KeyMayBeInBody => None,
        Disposition::Refused(rejection) => return Err(rejection),
        Disposition::PassThrough => {
            return Ok((RequestBody::untouched(body), None, None));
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
    let (body, charge) = Buffered::read(body, length, &limits).await?;
    let key = match key {
        // An unchanged clone of the layer has passed this very request on.
        None if was_unread && !is_unread() => None,
        key => identify(options, head, &body.data, key).await?,
    };
    Ok((RequestBody::buffered(body), key, charge))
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
        (Answer::Ran(ran @ Ran::Suspended), Some(own)) => (own, ran.outcome()),
        (Answer::Ran(_), Some(Reply::Rejection(rejection))) => rejected(rejection),
        (Answer::Ran(ran @ (Ran::Unprotected | Ran::WithoutKey)), Some(own)) => {
            (own, ran.outcome())
        }
        (_, Some(own @ (Reply::Error(_) | Reply::Panic(_)))) => {
            (own, ErrorCode::HandlerFailed.as_str())
        }
        (Answer::Ran(ran), Some(own)) => (own, ran.outcome()),
        (Answer::Ran(_), None) => rejected(Rejection::new(ErrorCode::HandlerFailed)),
        (Answer::Refused(code), Some(stream @ Reply::Stream(..))) => (stream, code.as_str()),
        (_, Some(stream @ Reply::Stream(..))) => (stream, ErrorCode::ResponseNotStored.as_str()),
        (Answer::Reused(difference), _) => rejected(Rejection::key_reused(difference)),
        (Answer::Refused(code), _) => rejected(Rejection::new(code)),
        (Answer::Replay(payload), _) => (replay(options, payload))
            .map_or_else(rejected, |response| (Reply::Response(response), "replayed")),
        (Answer::Cancelled, _) => return None,
    })
}
