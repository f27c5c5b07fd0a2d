//! Scaffolding: the shop as a process of its own, so that it can really be killed.

use std::{
    env, io,
    path::Path,
    process::{self, Stdio},
    thread,
    time::Duration,
};

use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::TcpListener,
    process::{Child, Command},
};
use tower::BoxError;
use tower_idempotency::{IdempotencyLayer, Keep, Scope, SqliteStore};

use crate::{checkout, say, shop::Shop};

/// The shop's `main`. Its first line of output is its URL.
pub(crate) async fn serve(
    folder: &Path,
    provider: &str,
    resume_within: Duration,
) -> Result<(), BoxError> {
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::ERROR)
        .with_writer(io::stderr)
        .init();
    // Its input closes when the story ends, however that happens.
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(0);
    });

    let store = SqliteStore::open(folder.join("idempotency.db")).await?;
    // This shop has no accounts; with them, use `Scope::user`. The times are short for the story's sake.
    let idempotent = IdempotencyLayer::new(store, Scope::global())
        .namespace("shop")
        .keep_request(Keep::new())
        .wait_for(Duration::from_secs(10))
        .lock_timeout(Duration::from_secs(2))
        .resume_within(resume_within);
    let app = checkout::routes(idempotent.clone(), Shop::open(folder, provider).await?);
    // Authentication would go around `app` after this, since a kept request has no credentials.
    tokio::spawn(
        idempotent
            .resumer(app.clone())
            .after(Duration::from_secs(1))
            .run(),
    );

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    println!("http://{}", listener.local_addr()?);
    Ok(idempotent.serve(listener, app).await?)
}

pub(crate) struct ShopProcess {
    child: Child,
    pub(crate) url: String,
}

impl ShopProcess {
    /// Runs this program again, to [`serve`].
    pub(crate) async fn start(
        folder: &Path,
        provider: &str,
        resume_within: Duration,
    ) -> Result<Self, BoxError> {
        let mut child = Command::new(env::current_exe()?)
            .arg("shop")
            .arg(folder)
            .arg(provider)
            .arg(resume_within.as_secs().to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let mut lines = BufReader::new(child.stdout.take().ok_or("no output")?).lines();
        let url = lines.next_line().await?.ok_or("the shop did not start")?;
        let id = child.id().ok_or("the shop has ended")?;
        say("shop", format!("starts as process {id}"));
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                say("shop", line);
            }
        });
        Ok(Self { child, url })
    }

    /// With SIGKILL, so that it can tidy nothing up.
    pub(crate) async fn kill(mut self) -> io::Result<()> {
        self.child.kill().await
    }
}
