//! The Lua scripts. Each touches one key, so that a cluster can route it.

use std::sync::LazyLock;

use redis::{Cmd, RedisResult, ServerErrorKind, Value};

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
        let invoke = |verb: &str, script: &str| {
            command(&[verb.as_bytes(), script.as_bytes(), b"1", key], arguments)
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

/// A command whose buffers are allocated once.
pub(super) fn command(head: &[&[u8]], tail: &[&[u8]]) -> Cmd {
    let words = head.iter().chain(tail);
    let size = words.clone().map(|word| word.len()).sum();
    let mut command = Cmd::with_capacity(head.len() + tail.len(), size);
    for word in words {
        command.arg(*word);
    }
    command
}
