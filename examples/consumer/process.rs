//! Scaffolding: a Redis of the story's own, and consumers as processes that can really be killed.

use std::{env, io, panic, path::Path, process::Stdio, thread, time::Duration};

use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    net::{TcpListener, TcpStream},
    process::{Child, ChildStdout, Command},
};
use tower::BoxError;

use crate::{say, worker};

pub(crate) struct RedisProcess {
    child: Child,
    pub(crate) url: String,
    _folder: TempDir,
}

impl RedisProcess {
    /// On a free loopback port, and in a temporary folder.
    pub(crate) async fn start(program: &Path) -> Result<Self, BoxError> {
        let address = TcpListener::bind("127.0.0.1:0").await?.local_addr()?;
        let _folder = TempDir::new()?;
        let mut child = Command::new(program)
            .args(["--bind", "127.0.0.1", "--port", &address.port().to_string()])
            // The store refuses a server that a crash would empty.
            .args(["--appendonly", "yes", "--appendfsync", "always", "--dir"])
            .arg(_folder.path())
            .stdout(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .map_err(|error| format!("install Redis 7, or name it with --server: {error}"))?;
        while TcpStream::connect(address).await.is_err() {
            if let Some(status) = child.try_wait()? {
                return Err(format!("Redis has ended with {status}").into());
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        let id = child.id().ok_or("Redis has ended")?;
        say("redis", format!("starts as process {id}"));
        let url = format!("redis://{address}");
        Ok(Self {
            child,
            url,
            _folder,
        })
    }

    pub(crate) async fn kill(mut self) -> io::Result<()> {
        self.child.kill().await
    }
}

/// A consumer's `main`. It stops when its input closes, as a real one would on SIGTERM.
pub(crate) async fn consume(url: &str, name: &str) -> Result<(), BoxError> {
    panic::set_hook(Box::new(|panic| {
        println!("panics: {}", panic.payload_as_str().unwrap_or_default());
    }));
    let input = thread::spawn(|| io::copy(&mut io::stdin(), &mut io::sink()));
    worker::work(url, name, || input.is_finished()).await
}

pub(crate) struct ConsumerProcess {
    name: &'static str,
    child: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl ConsumerProcess {
    /// Runs this program again, to [`consume`].
    pub(crate) fn start(url: &str, name: &'static str) -> Result<Self, BoxError> {
        let mut child = Command::new(env::current_exe()?)
            .args(["consumer", url, name])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let output = BufReader::new(child.stdout.take().ok_or("no output")?).lines();
        let id = child.id().ok_or("the consumer has ended")?;
        say(name, format!("starts as process {id}"));
        Ok(Self {
            name,
            child,
            output,
        })
    }

    /// Prints what it says, up to the first line that has these `words`.
    pub(crate) async fn until_it_says(&mut self, words: &str) -> Result<(), BoxError> {
        while let Some(line) = self.output.next_line().await? {
            say(self.name, &line);
            if line.contains(words) {
                return Ok(());
            }
        }
        Err(format!("{} has ended", self.name).into())
    }

    /// With SIGKILL, so that it can tidy nothing up.
    pub(crate) async fn kill(mut self) -> io::Result<()> {
        self.child.kill().await?;
        say(self.name, "is KILLED");
        Ok(())
    }

    pub(crate) async fn stop(mut self) -> Result<(), BoxError> {
        // Waiting closes its input.
        let status = self.child.wait().await?;
        if !status.success() {
            return Err(format!("{} has ended with {status}", self.name).into());
        }
        say(self.name, "drains and stops");
        Ok(())
    }
}
