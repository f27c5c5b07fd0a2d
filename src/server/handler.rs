//! The inner service as the engine's work: calls it, and says what becomes of its key.

use std::{future::poll_fn, task::Poll};

use bytes::Bytes;
use http::{HeaderMap, Method, Request, Response, StatusCode, request, response};
use http_body::Body;
use tokio::sync::oneshot;
use tower::{BoxError, Service};

use super::{
    body::{End, Recorded, Recorder, RequestBody, ResponseBody, Tail, pipe},
    extension::{Idempotency, Original},
    identify::keys_in_head,
    options::Options,
    rejection::{FromStep, Rejection},
    release::{asks_for_retry, mark_if_misleading, take_release},
    reply::{Delivery, Reply},
    stored::add_variant,
    variant::Variant,
};
use crate::{
    engine::{Attempt, Ending, Failure, Report, Settlement, Work},
    protocol::ErrorCode,
    record::{OnAbandoned, envelope::FAILED},
};

pub(super) struct Handler<'a, S, ReqBody, ResBody, E> {
    pub(super) options: &'a Options,
    pub(super) report: &'a Report,
    /// The ready service and its request, until it is called.
    pub(super) call: Option<(S, Box<request::Parts>, RequestBody<ReqBody>)>,
    /// Taken early by a response that streams.
    pub(super) client: Option<oneshot::Sender<Delivery<ResBody, E>>>,
    pub(super) reply: Option<Reply<ResBody, E>>,
    /// A copy from when a keyed request was passed on, since only its response says which ones count.
    pub(super) request_headers: HeaderMap,
}

impl<S, ReqBody, ResBody, E> Work for Handler<'_, S, ReqBody, ResBody, E>
where
    S: Service<Request<RequestBody<ReqBody>>, Response = Response<ResBody>, Error = E> + Send,
    S::Future: Send,
    E: Send,
    ReqBody: Send,
    ResBody: Body<Error: Into<BoxError>> + Send,
{
    fn report(&self) -> &Report {
        self.report
    }

    async fn cancelled(&mut self) {
        if let Some(client) = &mut self.client {
            client.closed().await;
        }
    }

    async fn run(&mut self, attempt: &Attempt) -> Ending {
        let (mut inner, mut head, mut body) = self.call.take().expect("work runs once at most");
        let watch = attempt.claim.as_ref().map(|claim| {
            self.report.record_attempt(attempt.number);
            let watch = body.watch();
            let head_keys = keys_in_head(self.options, &head);
            head.extensions.insert(Idempotency {
                claim: claim.clone(),
                attempt: attempt.number,
                added_by: self.options.id,
                original: Original(Some(watch.clone())),
                uri: head.uri.clone(),
                head_keys,
            });
            self.request_headers = head.headers.clone();
            watch
        });
        if attempt.is_resumable() {
            head.extensions.insert(attempt.steps());
        }
        #[cfg(feature = "postgres")]
        super::transaction::attach(attempt, &mut head.extensions);
        let method = head.method.clone();

        let response = inner.call(Request::from_parts(*head, body));
        drop(inner);
        let (mut head, body) = match response.await {
            Ok(response) => response.into_parts(),
            Err(error) => return Ending::Settle(self.fail(Reply::Error(error))),
        };
        // Decided before any of the response can reach the client. A handler further out may return
        // it after work of its own.
        let is_released = take_release(&mut head);
        let is_stored =
            attempt.is_recorded() && !is_released && self.options.stores(&head, watch.as_ref());
        mark_if_misleading(&mut head);
        if let Some(settlement) = self.unfinished(attempt, &head, is_stored) {
            self.reply = Some(match head.extensions.remove() {
                Some(FromStep(rejection)) => Reply::Rejection(rejection),
                None => Reply::Response(Response::from_parts(head, ResponseBody::untouched(body))),
            });
            return Ending::Settle(settlement);
        }
        let variant = Variant::of(&self.request_headers, &head.headers);
        #[cfg(feature = "postgres")]
        if let Some(commit) = super::transaction::Commit::asked_by(attempt, &mut head)
            && !is_released
        {
            let buffered = commit.buffer(self.options, is_stored, &method, head, body);
            return match buffered.await {
                Ok((reply, ending)) => {
                    self.reply = Some(reply);
                    with_variant(ending, variant)
                }
                Err(cause) => Ending::Settle(self.failed(Failure::CannotCommit(cause))),
            };
        }
        if is_stored {
            let settlement = self.record(&method, head, body).await;
            return with_variant(Ending::Settle(settlement), variant);
        }
        let response = Response::from_parts(head, ResponseBody::untouched(body));
        self.reply = Some(Reply::Response(response));
        Ending::Settle(Settlement::Release)
    }

    fn failed(&mut self, failure: Failure) -> Settlement {
        let reply = match failure {
            Failure::Panic(payload) => Reply::Panic(payload),
            Failure::CannotCommit(cause) => {
                tracing::error!("did not commit the request's transaction, because {cause}");
                match self.reply.take() {
                    Some(own @ (Reply::Error(_) | Reply::Panic(_))) => own,
                    Some(Reply::Stream(client, _)) => Reply::Stream(client, broken(cause)),
                    _ => Reply::Rejection(Rejection::new(ErrorCode::HandlerFailed)),
                }
            }
        };
        self.fail(reply)
    }

    fn overruled(&mut self) {
        if let Some(Reply::Stream(client, _)) = self.reply.take() {
            self.reply = Some(Reply::Stream(client, broken("the response was not stored")));
        }
    }
}

impl<S, ReqBody, ResBody: Body<Error: Into<BoxError>>, E> Handler<'_, S, ReqBody, ResBody, E> {
    pub(super) fn request_headers(&self) -> &HeaderMap {
        (self.call.as_ref()).map_or(&self.request_headers, |(_, head, _)| &head.headers)
    }

    /// What becomes of the key, if the response says that the work has begun and not ended.
    fn unfinished(
        &self,
        attempt: &Attempt,
        head: &response::Parts,
        is_stored: bool,
    ) -> Option<Settlement> {
        if attempt.is_resumable() {
            let has_failed = attempt.is_overruled() || is_server_error(head);
            return (has_failed || asks_for_retry(&head.headers)).then_some(Settlement::Suspend);
        }
        if !(is_stored && asks_for_retry(&head.headers)) {
            return None;
        }
        if self.options.engine.settings.on_abandoned == OnAbandoned::Rerun {
            return Some(Settlement::Suspend);
        }
        tracing::warn!(
            "a handler passed on an inner layer's request to retry, but cannot run again, so its claim \
             is abandoned: retry the sub-request in the handler, or make the route resumable"
        );
        Some(Settlement::Unknown)
    }

    /// Every failure counts as a bare 500.
    fn fail(&mut self, reply: Reply<ResBody, E>) -> Settlement {
        self.reply = Some(reply);
        if self.options.engine.settings.is_resumable {
            return Settlement::Suspend;
        }
        let (mut head, ()) = Response::new(()).into_parts();
        head.status = StatusCode::INTERNAL_SERVER_ERROR;
        if self.options.stores(&head, None) {
            Settlement::Store(vec![FAILED])
        } else {
            Settlement::Release
        }
    }

    /// Reads the body to its end. If that takes a wait, the client gets the head and the data
    /// meanwhile, but nothing that would tell it that the response is whole.
    async fn record(
        &mut self,
        method: &Method,
        head: response::Parts,
        body: ResBody,
    ) -> Settlement {
        let options = self.options;
        let mut recorder = Recorder::new(method, &head, body, options.max_response_body());
        let end = match poll_fn(|cx| Poll::Ready(recorder.read_ready(cx))).await {
            Some(end) => end,
            // The head is all that the client will get, so the head has to wait.
            None if recorder.length() == Some(0) => Box::pin(recorder.read_all(|_| ())).await,
            None => return Box::pin(self.stream(head, recorder)).await,
        };
        let settlement = settlement(options, &recorder, &end, head.status, &head.headers);
        let Recorded { data, tail } = recorder.finish(end, 0);
        let response = Response::from_parts(head, ResponseBody::recorded(data, tail));
        self.reply = Some(Reply::Response(response));
        settlement
    }

    async fn stream(
        &mut self,
        head: response::Parts,
        mut recorder: Recorder<ResBody>,
    ) -> Settlement {
        let (status, headers) = (head.status, head.headers.clone());
        let (writer, reader) = pipe();
        if let Some(client) = self.client.take() {
            let body = ResponseBody::live(reader, recorder.length());
            let _ = client.send(Ok(Ok(Response::from_parts(head, body))));
        }
        // This ending stands if the future is dropped.
        let late = broken("the response took longer than `max_run_time`");
        let Reply::Stream(writer, last) = self.reply.insert(Reply::Stream(writer, late)) else {
            unreachable!("it was set just now");
        };
        let mut sent = 0;
        let pass_on = |recorder: &Recorder<ResBody>| {
            let unsent = &recorder.data()[sent..];
            if !unsent.is_empty() && !recorder.looks_whole() {
                sent += unsent.len();
                writer.write(unsent);
            }
        };
        let end = recorder.read_all(pass_on).await;
        let settlement = settlement(self.options, &recorder, &end, status, &headers);
        *last = recorder.finish(end, sent);
        settlement
    }
}

/// What becomes of the key of a response that was recorded. With steps, a failure in its body counts
/// as one in its head does.
fn settlement<B: Body<Error: Into<BoxError>>>(
    options: &Options,
    recorder: &Recorder<B>,
    end: &End,
    status: StatusCode,
    headers: &HeaderMap,
) -> Settlement {
    let has_failed = || match end {
        End::Failed(_) | End::Panicked(_) => true,
        #[cfg(feature = "grpc")]
        End::Whole(Some(trailers)) => super::grpc::is_server_error(trailers),
        End::Whole(_) | End::TooLarge(_) => false,
    };
    if options.engine.settings.is_resumable && has_failed() {
        return Settlement::Suspend;
    }
    Settlement::Store(recorder.payload(end, status, headers, options.replay_cookies))
}

fn with_variant(mut ending: Ending, variant: Option<Variant>) -> Ending {
    if let Ending::Commit(payload) | Ending::Settle(Settlement::Store(payload)) = &mut ending
        && let Some(variant) = variant
    {
        add_variant(payload, variant);
    }
    ending
}

fn is_server_error(head: &response::Parts) -> bool {
    #[cfg(feature = "grpc")]
    if super::grpc::is_server_error(&head.headers) {
        return true;
    }
    head.status.is_server_error()
}

fn broken<B>(cause: &'static str) -> Recorded<B> {
    Recorded {
        data: Bytes::new(),
        tail: Tail::Error(cause.into()),
    }
}
