//! Measures this crate beside `idempotent` and `axum-idempotent`. docs/performance.md has the method.

mod chart;
mod contender;
mod fingerprint;
mod jobs;
mod latency;
mod loopback;
mod memory;
mod redis;
mod replicas;
mod rounds;
#[path = "../../layer/workload.rs"]
mod workload;

use std::path::PathBuf;

use clap::{Parser, Subcommand};

#[derive(Parser)]
struct Args {
    /// What to measure. The default is everything but the soak.
    #[command(subcommand)]
    measure: Option<Measure>,
    /// Where to draw the added times, as SVG.
    #[arg(long)]
    chart: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Measure {
    /// Added time on the memory store.
    Latency,
    /// Memory for each record, and the slowest request, at a million records.
    Memory,
    /// Requests each second on Redis.
    Redis,
    /// What waiting for a Redis replica costs.
    Replicas,
    /// A job's time, on the memory store and on Redis.
    Jobs,
    /// The fingerprint's throughput.
    Fingerprint,
    /// Throughput and p99 over loopback, with wrk.
    Loopback,
    /// Memory over five minutes with a short TTL.
    Soak,
    /// One contender's part of `memory`, which needs a process of its own.
    #[command(hide = true)]
    Fill { contender: contender::Kind },
}

#[tokio::main(worker_threads = 2)]
async fn main() {
    let args = Args::parse();
    use Measure::*;
    let all = vec![
        Latency,
        Memory,
        Redis,
        Replicas,
        Jobs,
        Fingerprint,
        Loopback,
    ];
    for measure in args.measure.map_or(all, |one| vec![one]) {
        match measure {
            Latency => latency::compare(args.chart.as_deref()).await,
            Memory => memory::compare(),
            Redis => redis::compare().await,
            Replicas => replicas::compare().await,
            Jobs => jobs::compare().await,
            Fingerprint => fingerprint::compare().await,
            Loopback => loopback::compare().await,
            Soak => memory::soak().await,
            Fill { contender } => memory::fill(contender).await,
        }
    }
}
