//! Reads and writes one row: by a bare command for a new key or a replay, and else by a script.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use redis::{Cmd, RedisResult, Value};

use super::{
    connection::Connection,
    error::{parse, refuses_writes, unexpected_reply},
    layout::{self, Stored},
    script::{self, MAYBE_HASH},
};
use crate::store::{Expiry, Lease, Purpose, Row, StorageKey, StoreError, Version, Write, Written};

/// The Redis keys under one prefix.
#[derive(Clone)]
pub(super) struct Keyspace {
    pub(super) connection: Arc<Connection>,
    pub(super) prefix: Arc<str>,
}

/// How much of a row to transfer.
#[derive(Clone, Copy)]
pub(super) enum Extent {
    Preview,
    Head,
    Whole,
}

/// A script's account of a row.
pub(super) struct Found {
    pub(super) stored: Stored,
    version: Version,
    expiry: f64,
    now: f64,
    pub(super) entries: Vec<Bytes>,
}

impl Keyspace {
    pub(super) async fn read(
        &self,
        key: &StorageKey,
        extent: Extent,
    ) -> Result<Option<Found>, StoreError> {
        let preview = (layout::LONGEST_HEADER + Row::PREVIEW).to_string();
        let arguments: &[&[u8]] = match extent {
            Extent::Preview => &[MAYBE_HASH, preview.as_bytes()],
            Extent::Head => &[MAYBE_HASH, b"-1"],
            Extent::Whole => &[MAYBE_HASH, b"-1", b"entries"],
        };
        let name = self.name(key);
        Found::parse(script::READ.run(&self.connection, &name, arguments).await)
    }

    /// The conflict that `write` would meet, found without writing.
    pub(super) async fn conflict(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Option<Written>, StoreError> {
        if life_of_new_string(expected, write).is_some() {
            let get = script::command(&[b"GET", &self.name(key)], &[]);
            if let Some(written) = self.try_bare(get).await? {
                return Ok(Some(written).filter(|written| *written != Written::Yes));
            }
        }
        let row = self.read(key, Extent::Head).await?.map(Found::into_row);
        Ok((row.as_ref().map(|row| row.version) != expected).then_some(Written::Conflict(row)))
    }

    pub(super) async fn write(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        let resends_before = self.connection.resends();
        let name = [self.prefix.as_bytes(), &in_hex(key)];
        let mut digits = itoa::Buffer::new();
        let life = match write.expiry {
            Expiry::In(life) => digits.format(life.as_millis() as u64).as_bytes(),
            Expiry::Keep => b"",
        };
        if let Some(duration) = life_of_new_string(expected, write) {
            let header = layout::first_header(write, duration);
            let value: &[&[u8]] = &[&header, &layout::queue(write.queue), &write.head];
            let words = [&[&b"SET"[..]][..], &name, value];
            let set = script::joined(&words, &[b"NX", b"GET", b"PX", life]);
            if let Some(written) = self.try_bare(set).await? {
                return Ok(written);
            }
        }

        if let Some(expected) = expected.filter(|_| only_replaces_the_head(write)) {
            let [old, new] = [expected, write.version].map(layout::start);
            let arguments = [&old[..], &new, &write.head, life];
            let reply = script::REPLACE.run_at(&self.connection, &name, &arguments);
            if reply.await.map_err(StoreError::unavailable)? == Value::Int(1) {
                return Ok(Written::Yes);
            }
        }
        // Boxed, or the two usual writes would pay for the larger future.
        Box::pin(self.write_any(&self.name(key), expected, write, life, resends_before)).await
    }

    async fn write_any(
        &self,
        name: &[u8],
        expected: Option<Version>,
        write: &Write,
        life: &[u8],
        resends_before: Option<u64>,
    ) -> Result<Written, StoreError> {
        let script = match write.purpose {
            Purpose::Start => &script::WRITE,
            _ => &script::WRITE_WHEN_FULL,
        };
        let may_be_hash = write.expects_entries || write.clears;
        let (expected, plan) = (expected.map(|it| it.0.to_be_bytes()), layout::plan(write));
        let mut arguments = vec![
            if may_be_hash { MAYBE_HASH } else { b"" },
            expected.as_slice().as_flattened(),
            &plan,
            life,
            &write.head,
        ];
        arguments.extend(write.appends.iter().map(|entry| &entry[..]));
        match script.run(&self.connection, name, &arguments).await {
            Ok(Value::Int(1)) => Ok(Written::Yes),
            Err(error) if error.code() == Some("OOM") => {
                // After a resend the first copy may be on its way still.
                let once = resends_before.is_some() && resends_before == self.connection.resends();
                let full = StoreError::full(error);
                Err(if once { full } else { full.in_doubt() })
            }
            reply => Ok(Written::Conflict(Found::parse(reply)?.map(Found::into_row))),
        }
    }

    /// Sends a command that gives the key's string. It costs the server far less than a script,
    /// which `None` asks for. `Yes` says that the key was absent.
    async fn try_bare(&self, command: Cmd) -> Result<Option<Written>, StoreError> {
        match self.connection.send(&command).await {
            Ok(Value::Nil) => Ok(Some(Written::Yes)),
            Ok(Value::BulkString(value)) => {
                let row = Stored::decode(value).into_timeless_row();
                Ok(row.map(|row| Written::Conflict(Some(row))))
            }
            Ok(_) => Err(unexpected_reply()),
            // A server that refuses writes can still be read, and so still replays.
            Err(error) if refuses_writes(&error) || error.code() == Some("WRONGTYPE") => Ok(None),
            Err(error) => Err(StoreError::unavailable(error)),
        }
    }

    /// The prefix, then the storage key in hexadecimal.
    pub(super) fn name(&self, key: &StorageKey) -> Vec<u8> {
        [self.prefix.as_bytes(), &in_hex(key)].concat()
    }
}

fn in_hex(key: &StorageKey) -> [u8; 64] {
    let mut digits = [0; 64];
    // It fails only for a buffer of the wrong length.
    let _ = hex::encode_to_slice(key.as_bytes(), &mut digits);
    digits
}

/// The row's life, if the write is one that `SET … NX` can make.
fn life_of_new_string(expected: Option<Version>, write: &Write) -> Option<Duration> {
    let is_string = !write.expects_entries && write.appends.is_empty();
    match write.expiry {
        Expiry::In(life) if expected.is_none() && is_string => Some(life),
        _ => None,
    }
}

/// Whether `replace.lua` can make the write.
fn only_replaces_the_head(write: &Write) -> bool {
    let is_string = !write.expects_entries && !write.clears && write.appends.is_empty();
    let has_plain_times = write.lease == Lease::None && write.expiry != Expiry::Keep;
    is_string && has_plain_times && !write.purpose.begins() && write.queue.is_none()
}

impl Found {
    fn parse(reply: RedisResult<Value>) -> Result<Option<Self>, StoreError> {
        type Reply = (Vec<u8>, Vec<u8>, f64, (f64, f64), Vec<Vec<u8>>);
        let Some((version, value, expiry, (seconds, micros), entries)) =
            parse::<Option<Reply>>(reply)?
        else {
            return Ok(None);
        };
        let version = version.try_into().map_err(|_| unexpected_reply())?;
        Ok(Some(Self {
            stored: Stored::decode(value),
            version: Version(u64::from_be_bytes(version)),
            expiry,
            now: seconds * 1000.0 + (micros / 1000.0).floor(),
            entries: entries.into_iter().map(Bytes::from).collect(),
        }))
    }

    pub(super) fn into_row(self) -> Row {
        self.stored.into_row(self.version, self.expiry, self.now)
    }
}
