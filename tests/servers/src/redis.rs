use std::{env, fs, process::Command, sync::Arc};

use nix::sys::signal::Signal;

use crate::{Certificates, Folder, Port, Process, process, wait_until};

/// How to start a Redis server. By default it has no password and no TLS, and syncs each write.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RedisConfig {
    lines: Vec<String>,
    pub(crate) password: Option<String>,
    pub(crate) certificates: Option<Arc<Certificates>>,
}

impl RedisConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a line to `redis.conf`.
    pub fn line(mut self, line: impl Into<String>) -> Self {
        self.lines.push(line.into());
        self
    }

    /// Requires a password.
    pub fn password(mut self, password: &str) -> Self {
        self.password = Some(password.to_owned());
        self
    }

    /// Accepts only TLS; clients trust [`Redis::certificates`].
    pub fn tls(mut self) -> Self {
        self.certificates = Some(Arc::new(Certificates::generate()));
        self
    }

    /// Keeps nothing on disk, so that a store needs a replica or `accept_loss=true`.
    pub fn in_memory(self) -> Self {
        self.line("appendonly no")
    }

    fn render(&self, port: u16) -> String {
        let mut lines = vec!["bind 127.0.0.1".to_owned()];
        if let Some(password) = &self.password {
            lines.push(format!("requirepass {password:?}\nmasterauth {password:?}"));
        }
        match &self.certificates {
            None => lines.push(format!("port {port}")),
            Some(certificates) => lines.extend([
                format!("port 0\ntls-port {port}"),
                format!("tls-cert-file {:?}", certificates.certificate()),
                format!("tls-key-file {:?}", certificates.key()),
                format!("tls-ca-cert-file {:?}", certificates.authority()),
                "tls-auth-clients no\ntls-replication yes\ntls-cluster yes".to_owned(),
            ]),
        }
        lines.push("save \"\"\nrepl-diskless-sync-delay 0".to_owned());
        lines.push("appendonly yes\nappendfsync always".to_owned());
        lines.extend_from_slice(&self.lines);
        lines.join("\n") + "\n"
    }
}

/// One Redis server. The environment variable `TEST_REDIS_SERVER` names another program than
/// `redis-server`, such as Valkey's.
#[derive(Debug)]
pub struct Redis {
    process: Option<Process>,
    config: RedisConfig,
    flags: &'static [&'static str],
    port: Port,
    folder: Folder,
}

impl Redis {
    /// Starts a server with the default configuration.
    pub fn start() -> Self {
        Self::start_with(RedisConfig::new())
    }

    /// Starts a server.
    pub fn start_with(config: RedisConfig) -> Self {
        Self::start_with_flags(config, &[])
    }

    pub(crate) fn start_with_flags(config: RedisConfig, flags: &'static [&'static str]) -> Self {
        let (port, folder) = (Port::reserve(), Folder::create());
        let file = folder.path().join("redis.conf");
        fs::write(file, config.render(port.number())).expect("redis.conf");
        let mut server = Self {
            process: None,
            config,
            flags,
            port,
            folder,
        };
        server.restart();
        server
    }

    /// The server's port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// The certificates of a server with TLS.
    pub fn certificates(&self) -> &Certificates {
        (self.config.certificates.as_ref()).expect("a server with TLS")
    }

    /// The server's URL, with its password.
    pub fn url(&self) -> String {
        self.url_of("", std::slice::from_ref(self))
    }

    /// The URL of `servers`, with the TLS and password of this one.
    pub(crate) fn url_of(&self, scheme_suffix: &str, servers: &[Self]) -> String {
        let tls = self.config.certificates.as_ref().map_or("", |_| "s");
        let login = self
            .escaped_password()
            .map(|password| format!(":{password}@"));
        let hosts = servers.iter().map(|node| node.port.address().to_string());
        let (login, hosts) = (login.unwrap_or_default(), Vec::from_iter(hosts).join(","));
        format!("redis{tls}{scheme_suffix}://{login}{hosts}")
    }

    pub(crate) fn escaped_password(&self) -> Option<String> {
        Some(self.config.password.as_ref()?.bytes().map(escape).collect())
    }

    /// Runs a command and returns its reply or error as `redis-cli` prints it.
    pub fn cli(&self, arguments: &[&str]) -> String {
        let mut command = Command::new("redis-cli");
        command.args(["-h", "127.0.0.1", "-p", &self.port().to_string()]);
        command.envs((self.config.password.iter()).map(|password| ("REDISCLI_AUTH", password)));
        if let Some(certificates) = &self.config.certificates {
            (command.args(["--tls", "--cacert"])).arg(certificates.authority());
        }
        let output = process::run(command.args(arguments), "redis-tools");
        let text = [output.stdout, output.stderr].concat();
        String::from_utf8_lossy(&text).trim().to_owned()
    }

    /// Whether the server has been started and not stopped or killed since.
    pub fn is_running(&self) -> bool {
        self.process.is_some()
    }

    /// Whether the server runs as a primary.
    pub fn is_primary(&self) -> bool {
        self.is_running() && self.cli(&["ROLE"]).starts_with("master")
    }

    /// Whether the server runs as a replica that has its primary's data.
    pub fn is_synced_replica(&self) -> bool {
        self.is_running() && (self.cli(&["INFO", "replication"])).contains("_link_status:up")
    }

    /// Waits until that many replicas answer this primary's `WAIT`, which can be a second after they
    /// are in sync.
    pub fn wait_for_replicas(&self, count: usize) {
        wait_until("the replicas answer", || {
            // Outside a cluster the replicas are sent this, and it leaves nothing behind.
            self.cli(&["PUBLISH", "probe", ""]);
            let info = self.cli(&["INFO", "replication"]);
            let online = info.lines().filter(|line| line.contains("state=online"));
            online.filter(|line| !line.contains("offset=0,")).count() == count
        });
    }

    /// Shuts down cleanly.
    pub fn stop(&mut self) {
        if let Some(process) = self.process.take() {
            process.stop(Signal::SIGTERM);
        }
    }

    /// Ends the server with SIGKILL.
    pub fn kill(&mut self) {
        if let Some(process) = self.process.take() {
            process.kill();
        }
    }

    /// Stops the server if it runs, and starts it on the same port and folder.
    pub fn restart(&mut self) {
        self.stop();
        let program = env::var_os("TEST_REDIS_SERVER").unwrap_or_else(|| "redis-server".into());
        let mut command = Command::new(program);
        command.current_dir(self.folder.path());
        command.arg("redis.conf").args(self.flags);
        let mut process = Process::spawn(&mut command, &self.folder.path().join("log"))
            .unwrap_or_else(|error| process::missing(&command, "redis-server", &error));
        process.wait_until_ready(|| self.cli(&["PING"]) == "PONG");
        self.process = Some(process);
    }

    /// Freezes the server with SIGSTOP.
    pub fn pause(&self) {
        self.process.as_ref().expect("a running server").pause();
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&self) {
        self.process.as_ref().expect("a running server").resume();
    }
}

fn escape(byte: u8) -> String {
    if byte.is_ascii_alphanumeric() || byte == b'-' {
        char::from(byte).into()
    } else {
        format!("%{byte:02X}")
    }
}
