//! The Lua scripts. Each touches one key, so that a cluster can route it.

use std::{io::Write, sync::LazyLock};

use redis::{Cmd, RedisResult, RedisWrite, ServerErrorKind, Value};

use super::connection::Connection;

pub(super) struct Script {
    source: &'static str,
    digest: LazyLock<String>,
}

macro_rules! script {
    ($start:literal $(, $file:literal)*) => {{
        const SOURCE: &str = concat!($start $(, include_str!(concat!("lua/", $file, ".lua")))*);
        Script {
            source: SOURCE,
            digest: LazyLock::new(|| redis::Script::new(SOURCE).get_hash().to_owned()),
        }
    }};
}

/// As the first argument of `READ` or `WRITE`, this says that the key may well be a hash.
pub(super) const MAYBE_HASH: &[u8] = b"hash?";

pub(super) static READ: Script = script!("", "find", "read");
/// With no flags, a full server runs it and refuses only its first write. So it still replays.
pub(super) static WRITE: Script = script!("", "find", "write");
pub(super) static WRITE_WHEN_FULL: Script = script!("#!lua flags=allow-oom\n", "find", "write");
pub(super) static REPLACE: Script = script!("#!lua flags=allow-oom\n", "replace");
pub(super) static INDEX: Script = script!("", "index");
pub(super) static INDEX_WHEN_FULL: Script = script!("#!lua flags=allow-oom\n", "index");
/// Unlike a bare `SCAN`, this goes to the primary that serves its key.
pub(super) static SCAN: Script =
    script!("return redis.call('SCAN', ARGV[1], 'MATCH', ARGV[2], 'COUNT', ARGV[3])");

impl Script {
    pub(super) async fn run(
        &self,
        connection: &Connection,
        key: &[u8],
        arguments: &[&[u8]],
    ) -> RedisResult<Value> {
        self.run_at(connection, &[key], arguments).await
    }

    /// The same for a key whose name is in pieces.
    pub(super) async fn run_at(
        &self,
        connection: &Connection,
        key: &[&[u8]],
        arguments: &[&[u8]],
    ) -> RedisResult<Value> {
        let invoke = |verb: &str, script: &str| {
            joined(
                &[&[verb.as_bytes()], &[script.as_bytes()], &[b"1"], key],
                arguments,
            )
        };
        match connection.send(&invoke("EVALSHA", &self.digest)).await {
            // `EVAL` caches the script too, and unlike `SCRIPT LOAD` needs only this key's node.
            Err(error) if error.kind() == ServerErrorKind::NoScript.into() => {
                Box::pin(connection.send(&invoke("EVAL", self.source))).await
            }
            reply => reply,
        }
    }
}

pub(super) fn command(head: &[&[u8]], tail: &[&[u8]]) -> Cmd {
    joined(&[], &[head, tail].concat())
}

/// A command whose buffers are allocated once. Each of its first words is joined from pieces.
pub(super) fn joined(head: &[&[&[u8]]], tail: &[&[u8]]) -> Cmd {
    let pieces = head.iter().copied().flatten().chain(tail);
    let size = pieces.map(|piece| piece.len()).sum();
    let mut command = Cmd::with_capacity(head.len() + tail.len(), size);
    for pieces in head {
        let mut word = command.writer_for_next_arg();
        // It writes to memory, which cannot fail.
        pieces.iter().for_each(|piece| drop(word.write_all(piece)));
    }
    for word in tail {
        command.arg(*word);
    }
    command
}
