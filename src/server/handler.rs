//! The inner service as the engine's work: calls it, and says what becomes of its key.

use std::{future::poll_fn, task::Poll};

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, request, response};
use http_body::Body;
use tokio::sync::oneshot;
use tower::{BoxError, Service};
use tracing::Span;

use super::{
    body::{Recorded, Recorder, RequestBody, ResponseBody, Tail, pipe},
    extension::{Idempotency, ReleaseKey},
    nesting::{FromInnerLayer, Original},
    options::Options,
    rejection::Rejection,
    reply::{Delivery, Reply},
};
use crate::{
    engine::{Attempt, Ending, Failure, Work, envelope::FAILED},
    protocol::ErrorCode,
};

pub(super) struct Handler<'a, S, ReqBody, ResBody, E> {
    pub(super) options: &'a Options,
    pub(super) span: &'a Span,
    /// The ready service and its request, until it is called.
    pub(super) call: Option<(S, Box<request::Parts>, RequestBody<ReqBody>)>,
    /// Taken early by a response that streams.
    pub(super) client: Option<oneshot::Sender<Delivery<ResBody, E>>>,
    pub(super) reply: Option<Reply<ResBody, E>>,
}

impl<S, ReqBody, ResBody, E> Work for Handler<'_, S, ReqBody, ResBody, E>
where
    S: Service<Request<RequestBody<ReqBody>>, Response = Response<ResBody>, Error = E> + Send,
    S::Future: Send,
    E: Send,
    ReqBody: Send,
    ResBody: Body<Error: Into<BoxError>> + Send,
{
    async fn cancelled(&mut self) {
        if let Some(client) = &mut self.client {
            client.closed().await;
        }
    }

    async fn run(&mut self, attempt: &Attempt) -> Ending {
        let Some((mut inner, mut head, mut body)) = self.call.take() else {
            return Ending::Unknown;
        };
        if let Some(claim) = &attempt.claim {
            self.span.record("attempt", attempt.number);
            let (original, unread) = Original::new();
            body.hold_until_read(unread);
            head.extensions.insert(Idempotency {
                claim: claim.clone(),
                attempt: attempt.number,
                added_by: self.options.id,
                original,
            });
        }
        #[cfg(feature = "postgres")]
        super::transaction::attach(attempt, &mut head.extensions);
        let method = head.method.clone();

        let response = inner.call(Request::from_parts(*head, body));
        drop(inner);
        let (mut head, body) = match response.await {
            Ok(response) => response.into_parts(),
            Err(error) => return self.fail(Reply::Error(error)),
        };
        #[cfg(feature = "postgres")]
        if super::transaction::is_to_commit(attempt, &head) {
            let buffered = super::transaction::buffer(attempt, self.options, &method, head, body);
            return match buffered.await {
                Ok((reply, ending)) => {
                    self.reply = Some(reply);
                    ending
                }
                Err(cause) => self.failed(Failure::CannotCommit(cause)),
            };
        }
        if attempt.is_recorded() && self.options.stores(&head) {
            return self.record(&method, head, body).await;
        }
        // A handler further out may return this response after work of its own.
        head.extensions.remove::<ReleaseKey>();
        head.extensions.insert(FromInnerLayer);
        let response = Response::from_parts(head, ResponseBody::untouched(body));
        self.reply = Some(Reply::Response(response));
        Ending::Release
    }

    fn failed(&mut self, failure: Failure) -> Ending {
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
}

impl<S, ReqBody, ResBody: Body<Error: Into<BoxError>>, E> Handler<'_, S, ReqBody, ResBody, E> {
    /// Every failure counts as a bare 500.
    fn fail(&mut self, reply: Reply<ResBody, E>) -> Ending {
        self.reply = Some(reply);
        let (mut head, ()) = Response::new(()).into_parts();
        head.status = StatusCode::INTERNAL_SERVER_ERROR;
        if self.options.stores(&head) {
            Ending::Store(vec![FAILED])
        } else {
            Ending::Release
        }
    }

    /// Reads the body to its end. If that takes a wait, the client gets the head and the data
    /// meanwhile, but nothing that would tell it that the response is whole.
    async fn record(&mut self, method: &Method, head: response::Parts, body: ResBody) -> Ending {
        let options = self.options;
        let mut recorder = Recorder::new(method, &head, body, options.max_response_body);
        let end = match poll_fn(|cx| Poll::Ready(recorder.read_ready(cx))).await {
            Some(end) => end,
            // The head is all that the client will get, so the head has to wait.
            None if recorder.length() == Some(0) => Box::pin(recorder.read_all(|_| ())).await,
            None => return Box::pin(self.stream(head, recorder)).await,
        };
        let payload = recorder.payload(&end, head.status, &head.headers, options.replay_cookies);
        let Recorded { data, tail } = recorder.finish(end, 0);
        let response = Response::from_parts(head, ResponseBody::recorded(data, tail));
        self.reply = Some(Reply::Response(response));
        Ending::Store(payload)
    }

    async fn stream(&mut self, head: response::Parts, mut recorder: Recorder<ResBody>) -> Ending {
        let (status, headers) = (head.status, head.headers.clone());
        let (writer, reader) = pipe();
        if let Some(client) = self.client.take() {
            let body = ResponseBody::live(reader, recorder.length());
            let _ = client.send(Ok(Ok(Response::from_parts(head, body))));
        }
        // This ending stands if the future is dropped.
        let late = broken("the response took longer than `max_run_time`");
        let Reply::Stream(writer, last) = self.reply.insert(Reply::Stream(writer, late)) else {
            return Ending::Unknown;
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
        let payload = recorder.payload(&end, status, &headers, self.options.replay_cookies);
        *last = recorder.finish(end, sent);
        Ending::Store(payload)
    }
}

fn broken<B>(cause: &'static str) -> Recorded<B> {
    Recorded {
        data: Bytes::new(),
        tail: Tail::Error(cause.into()),
    }
}
