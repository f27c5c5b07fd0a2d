//! Carries a response from the task that records it to its client.
//!
//! Writing never waits, so a slow client cannot hold up the record. What it has yet to read piles
//! up in one buffer, which `max_response_body` bounds.

use std::{
    mem,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use parking_lot::Mutex;

use super::recorded::{Recorded, Tail};

pub(in crate::server) fn pipe<B>() -> (Writer<B>, Reader<B>) {
    let state = Arc::new(Mutex::new(State {
        unread: Vec::new(),
        last: None,
        reader: None,
    }));
    (Writer(state.clone()), Reader(state))
}

struct State<B> {
    unread: Vec<u8>,
    last: Option<Recorded<B>>,
    reader: Option<Waker>,
}

pub(in crate::server) struct Writer<B>(Arc<Mutex<State<B>>>);

impl<B> Writer<B> {
    pub(in crate::server) fn write(&self, data: &[u8]) {
        self.update(|state| state.unread.extend_from_slice(data));
    }

    pub(in crate::server) fn finish(self, last: Recorded<B>) {
        self.update(|state| state.last = Some(last));
    }

    fn update(&self, change: impl FnOnce(&mut State<B>)) {
        let mut state = self.0.lock();
        change(&mut state);
        if let Some(reader) = state.reader.take() {
            reader.wake();
        }
    }
}

impl<B> Drop for Writer<B> {
    /// A recording that was dropped unfinished must not look like a whole response.
    fn drop(&mut self) {
        self.update(|state| {
            state.last.get_or_insert_with(|| Recorded {
                data: Bytes::new(),
                tail: Tail::Error("the recording stopped".into()),
            });
        });
    }
}

pub(in crate::server) struct Reader<B>(Arc<Mutex<State<B>>>);

pub(super) enum Piece<B> {
    Data(Bytes),
    Last(Recorded<B>),
}

impl<B> Reader<B> {
    pub(super) fn poll_piece(&self, cx: &mut Context<'_>) -> Poll<Piece<B>> {
        let mut state = self.0.lock();
        if !state.unread.is_empty() {
            return Poll::Ready(Piece::Data(mem::take(&mut state.unread).into()));
        }
        if let Some(last) = state.last.take() {
            return Poll::Ready(Piece::Last(last));
        }
        state.reader = Some(cx.waker().clone());
        Poll::Pending
    }
}
