//! Starts a server, and loads it with wrk.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout, Command, Stdio},
    thread::sleep,
    time::Duration,
};

use clap::ValueEnum;

use super::server::App;
use crate::{
    runtime::Runtime,
    workload::{PAYMENT, fresh_keys},
};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/wrk.lua");
const CONNECTIONS: u64 = 64;
pub const SECONDS: &str = "2";

/// Where each figure is in what [`measure`] returns.
pub const FIRST: usize = 0;
pub const REPLAY: usize = 1;
pub const FIRST_P99: usize = 2;
pub const PATHS: [(usize, &str); 2] = [(FIRST, "first requests"), (REPLAY, "replays")];

/// First requests a second, replays of those keys a second, and the p99 of the first in milliseconds.
pub fn measure(app: App, runtime: Runtime, store: &str) -> [f64; 3] {
    let mut server = Server::start(app, runtime, store);
    let fresh = || fresh_keys(1 << 30).start;
    // Opens the store's connections, and prepares its statements.
    server.load("1", fresh(), 1 << 30);

    let (keys, before) = (fresh(), server.starts());
    let first = server.load(SECONDS, keys, 1 << 30);
    let starts = server.starts();
    assert!(starts - before >= first.responses, "a new key did not run");
    // wrk asks for one request that it never sends, and leaves its last ones unanswered.
    let replays = server.load(SECONDS, keys + 2, first.responses - 2 * CONNECTIONS);
    // One of those may be far behind and never have been read, so starts are held against keys.
    let (all_starts, distinct_keys) = (server.starts() - before, first.made - 1);
    assert!(
        app == App::Bare || all_starts <= distinct_keys,
        "{app:?}: {all_starts} starts for {distinct_keys} keys"
    );
    [first.rate, replays.rate, first.p99]
}

struct Server {
    process: Child,
    output: BufReader<ChildStdout>,
    url: String,
}

struct Report {
    made: u64,
    responses: u64,
    rate: f64,
    p99: f64,
}

fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().unwrap().get_name().to_owned()
}

impl Server {
    fn start(app: App, runtime: Runtime, store: &str) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["serve", &name(app), &name(runtime), store]);
        let process = command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = process.spawn().unwrap();
        let output = BufReader::new(process.stdout.take().unwrap());
        let url = String::new();
        let mut server = Self {
            process,
            output,
            url,
        };
        server.url = server.read_line();
        server
    }

    fn read_line(&mut self) -> String {
        let mut line = String::new();
        self.output.read_line(&mut line).unwrap();
        line.trim().to_owned()
    }

    /// Once the requests that wrk left behind have had time to end.
    fn starts(&mut self) -> u64 {
        sleep(Duration::from_millis(100));
        writeln!(self.process.stdin.as_ref().unwrap()).unwrap();
        self.read_line().parse().unwrap()
    }

    fn load(&self, seconds: &str, first_key: u64, keys: u64) -> Report {
        let mut wrk = Command::new("wrk");
        wrk.args(["-t1", "-c", &CONNECTIONS.to_string(), "-d", seconds]);
        wrk.args(["-s", SCRIPT, &self.url, "--"]);
        wrk.args([&first_key.to_string(), &keys.to_string(), PAYMENT]);
        let output = String::from_utf8(wrk.output().expect("wrk is installed").stdout).unwrap();
        let figures = output.lines().last().unwrap().split_whitespace();
        let figures: Vec<f64> = figures.map(|figure| figure.parse().unwrap()).collect();
        assert_eq!(figures[3], 0.0, "some requests failed: {output}");
        Report {
            made: figures[4] as u64,
            responses: figures[0] as u64,
            rate: figures[1],
            p99: figures[2],
        }
    }
}

impl Drop for Server {
    /// Waiting closes its input, which ends it.
    fn drop(&mut self) {
        let _ = self.process.wait();
    }
}
