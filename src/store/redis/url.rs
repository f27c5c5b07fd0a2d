//! Reads a store's URL.
//!
//! No error repeats any of its text: in a malformed URL, any part may be a piece of the password.

use std::{fmt, fs};

use percent_encoding::percent_decode_str;
use redis::{ConnectionAddr, RedisConnectionInfo};
use tower::BoxError;
use url::Host;

use super::tls::{self, Certificates};

pub(super) const DEFAULT_PREFIX: &str = "idempotency:";

const SCHEMES: &str = "the URL must start with redis://, rediss://, valkey:// or valkeys://, \
                       with +cluster, +sentinel or +unix before the colon where it applies";
const ESCAPE: &str = "in a password, write / ? # % as %2F %3F %23 %25";

pub(super) struct RedisUrl {
    pub(super) deployment: Deployment,
    /// At least one: the server, some of the cluster's nodes, or the sentinels.
    pub(super) addresses: Vec<ConnectionAddr>,
    pub(super) login: RedisConnectionInfo,
    pub(super) tls: Option<Certificates>,
    pub(super) prefix: String,
    /// The fewest to wait for.
    pub(super) replicas: Option<usize>,
    pub(super) accepts_loss: bool,
}

pub(super) enum Deployment {
    /// One address, which may turn out to be a cluster's.
    Server,
    Cluster,
    Sentinel(Service),
}

#[derive(Clone)]
pub(super) struct Service {
    pub(super) name: String,
    /// For the sentinels themselves.
    pub(super) login: RedisConnectionInfo,
}

impl RedisUrl {
    pub(super) fn parse(text: &str) -> Result<Self, BoxError> {
        let (scheme, rest) = text.trim().split_once("://").ok_or(SCHEMES)?;
        let scheme = scheme.to_ascii_lowercase();
        let (product, variant) = scheme.split_once('+').unwrap_or((&scheme, ""));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (user_info, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        if text.contains('#') || (path.contains('@') && !authority.is_empty()) {
            return Err(format!("the URL has a stray # or @; {ESCAPE}").into());
        }

        let mut query = Query::parse(query)?;
        let (user, password) = user_info.split_once(':').unwrap_or((user_info, ""));
        let mut url = Self {
            deployment: Deployment::Server,
            addresses: Vec::new(),
            login: login(Some(decode(user)?), Some(decode(password)?)),
            tls: match product {
                "redis" | "valkey" => None,
                "rediss" | "valkeys" => Some(query.take_certificates()?),
                _ => return Err(SCHEMES.into()),
            },
            prefix: (query.take("prefix")).unwrap_or_else(|| DEFAULT_PREFIX.to_owned()),
            replicas: (query
                .take("wait_for_replicas")
                .map(|it| it.parse())
                .transpose())
            .map_err(|_| "`wait_for_replicas` must be a number")?,
            accepts_loss: (query.take("accept_loss").map_or(Ok(false), |it| it.parse()))
                .map_err(|_| "`accept_loss` must be true or false")?,
        };

        let mut database = path.trim_end_matches('/').to_owned();
        match variant {
            "" if hosts.contains(',') => {
                return Err("several hosts need redis+cluster:// or redis+sentinel://".into());
            }
            "" => url.add_hosts(hosts, 6379)?,
            "cluster" => {
                url.deployment = Deployment::Cluster;
                url.add_hosts(hosts, 6379)?;
            }
            "sentinel" => {
                let (name, rest) = database.split_once('/').unwrap_or((&database, ""));
                url.deployment = Deployment::Sentinel(Service::new(name, &mut query)?);
                url.add_hosts(hosts, 26379)?;
                database = rest.to_owned();
            }
            "unix" if authority.is_empty() && url.tls.is_none() => {
                let path = format!("/{}", decode(path)?);
                url.addresses.push(ConnectionAddr::Unix(path.into()));
                url.login = login(query.take("user"), query.take("pass"));
                database = query.take("db").unwrap_or_default();
            }
            "unix" => return Err("a socket's URL is redis+unix:///path".into()),
            _ => return Err(SCHEMES.into()),
        }
        if !database.is_empty() {
            let number: u32 = (database.parse()).map_err(|_| "the database must be a number")?;
            url.login = url.login.set_db(number.into());
        }
        query.finish().map(|()| url)
    }

    /// The address of a node of this deployment. One that announces no host is at the URL's.
    pub(super) fn address(&self, host: String, port: u16) -> ConnectionAddr {
        let host = match self.addresses.first() {
            Some(ConnectionAddr::Tcp(own, _) | ConnectionAddr::TcpTls { host: own, .. })
                if host.is_empty() =>
            {
                own.clone()
            }
            _ => host,
        };
        match self.tls {
            None => ConnectionAddr::Tcp(host, port),
            Some(_) => ConnectionAddr::TcpTls {
                host,
                port,
                insecure: false,
                tls_params: None,
            },
        }
    }

    fn add_hosts(&mut self, hosts: &str, default_port: u16) -> Result<(), BoxError> {
        for host in hosts.split(',') {
            let parsed = url::Url::parse(&format!("redis://{}", host.trim()))
                .map_err(|error| format!("{error}; {ESCAPE}"))?;
            let name = match parsed.host().ok_or("the URL has no host")? {
                Host::Ipv6(address) => address.to_string(),
                host => host.to_string(),
            };
            let address = self.address(name, parsed.port().unwrap_or(default_port));
            self.addresses.push(address);
        }
        Ok(())
    }
}

impl fmt::Display for RedisUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let product = match self.deployment {
            Deployment::Server => "Redis",
            Deployment::Cluster => "Redis Cluster",
            Deployment::Sentinel(_) => "Redis Sentinel",
        };
        let addresses: Vec<_> = self.addresses.iter().map(ToString::to_string).collect();
        write!(f, "{product} at {}", addresses.join(", "))
    }
}

impl Service {
    fn new(name: &str, query: &mut Query) -> Result<Self, BoxError> {
        if name.is_empty() {
            return Err(
                "the service's name is missing, as in redis+sentinel://host/mymaster".into(),
            );
        }
        let user = query.take("sentinel_username");
        Ok(Self {
            name: decode(name)?,
            login: login(user, query.take("sentinel_password")),
        })
    }
}

/// The options not yet used. A `+` is itself, since passwords hold more of those than spaces.
struct Query(Vec<(String, String)>);

impl Query {
    fn parse(query: &str) -> Result<Self, BoxError> {
        let pairs = query.split('&').filter(|pair| !pair.is_empty());
        let pairs = pairs.map(|pair| {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            Ok((name.to_owned(), decode(value)?))
        });
        pairs.collect::<Result<_, _>>().map(Self)
    }

    fn take(&mut self, name: &str) -> Option<String> {
        let index = self.0.iter().position(|(found, _)| found == name)?;
        Some(self.0.remove(index).1)
    }

    fn take_certificates(&mut self) -> Result<Certificates, BoxError> {
        tls::check_available()?;
        let mut read = |option| {
            let contents = self.take(option).map(fs::read).transpose();
            contents.map_err(|error| format!("cannot read `{option}`: {error}"))
        };
        let identity = match (read("cert_file")?, read("key_file")?) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => return Err("`cert_file` and `key_file` go together".into()),
        };
        Ok(Certificates {
            identity,
            authority: read("ca_file")?,
        })
    }

    fn finish(mut self) -> Result<(), BoxError> {
        // The `redis` crate's option, in a URL shared with the application. It changes nothing here.
        self.take("protocol");
        if self.0.is_empty() {
            return Ok(());
        }
        Err(format!(
            "an option is unknown, repeated or out of place: the query takes `prefix`, \
             `accept_loss` and `wait_for_replicas`, with TLS `ca_file`, `cert_file` and `key_file`, and \
             with Sentinel `sentinel_username` and `sentinel_password`; {ESCAPE}"
        )
        .into())
    }
}

fn login(user: Option<String>, password: Option<String>) -> RedisConnectionInfo {
    let user = user.filter(|user| !user.is_empty());
    let password = password.filter(|password| !password.is_empty());
    let login = RedisConnectionInfo::default();
    match (user, password) {
        (None, None) => login,
        (None, Some(password)) => login.set_password(password),
        // The driver logs in only if there is a password, and a `nopass` user accepts any.
        (Some(user), password) => login
            .set_username(user)
            .set_password(password.unwrap_or_default()),
    }
}

fn decode(text: &str) -> Result<String, BoxError> {
    let decoded = percent_decode_str(text).decode_utf8();
    Ok((decoded.map_err(|_| format!("a % escape is not UTF-8; {ESCAPE}"))?).into_owned())
}
