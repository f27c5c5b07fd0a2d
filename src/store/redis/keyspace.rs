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
use crate::store::{Expiry, Purpose, Row, StorageKey, StoreError, Version, Write, Written};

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
        let (name, resends_before) = (self.name(key), self.connection.resends());
        let mut digits = itoa::Buffer::new();
        let life = match write.expiry {
            Expiry::In(life) => digits.format(life.as_millis() as u64).as_bytes(),
            Expiry::Keep => b"",
        };
        if let Some(duration) = life_of_new_string(expected, write) {
            let set = script::command(
                &[b"SET", &name, &layout::first_value(write, duration)],
                &[b"NX", b"GET", b"PX", life],
            );
            if let Some(written) = self.try_bare(set).await? {
                return Ok(written);
            }
        }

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
        match script.run(&self.connection, &name, &arguments).await {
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
        let mut digits = [0; 64];
        // It fails only for a buffer of the wrong length.
        let _ = hex::encode_to_slice(key.as_bytes(), &mut digits);
        [self.prefix.as_bytes(), &digits].concat()
    }
}

/// The row's life, if the write is one that `SET … NX` can make.
fn life_of_new_string(expected: Option<Version>, write: &Write) -> Option<Duration> {
    let is_string = !write.expects_entries && write.appends.is_empty();
    match write.expiry {
        Expiry::In(life) if expected.is_none() && is_string => Some(life),
        _ => None,
    }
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
