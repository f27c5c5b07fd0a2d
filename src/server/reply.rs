use std::any::Any;

use http::Response;

use super::{
    body::{Recorded, ResponseBody, Writer},
    rejection::Rejection,
    replay::Replay,
};

/// What a request's client gets. It is held back until the key is settled, so that an immediate
/// retry finds the record.
pub(super) enum Reply<B, E> {
    Response(Response<ResponseBody<B>>),
    /// The head has left already. This is the way to the client, and the end of the body.
    Stream(Writer, Recorded),
    Replay(Replay),
    Rejection(Rejection),
    Error(E),
    Panic(Box<dyn Any + Send>),
}

/// The response, or the handler's error, or its panic.
pub(super) type Delivery<B, E> = std::thread::Result<Result<Response<ResponseBody<B>>, E>>;
