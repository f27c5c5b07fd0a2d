//! The Lua scripts. Each touches one key, so that a cluster can route it.

use std::sync::LazyLock;

use redis::{Cmd, RedisResult, ServerErrorKind, Value};

use super::connection::Connection;

pub(super) struct Script {
    source: &'static str,
    digest: LazyLock<String>,
}

macro_rules! script {
    ($($part:expr),+) => {{
        const SOURCE: &str = concat!($($part),+);
        Script {
            source: SOURCE,
            digest: LazyLock::new(|| redis::Script::new(SOURCE).get_hash().to_owned()),
        }
    }};
}

pub(super) static READ: Script = script!(include_str!("lua/read.lua"));
pub(super) static TOUCH_AND_READ: Script =
    script!(include_str!("lua/touch.lua"), include_str!("lua/read.lua"));
pub(super) static SWAP: Script = script!(include_str!("lua/swap.lua"));
pub(super) static SWAP_WHEN_FULL: Script =
    script!("#!lua flags=allow-oom\n", include_str!("lua/swap.lua"));
pub(super) static COMPLETE: Script = script!(include_str!("lua/complete.lua"));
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
