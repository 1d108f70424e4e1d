//! Fetches debug files from the servers in `DEBUGINFOD_URLS`, into the cache that elfutils has.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, io};

use ureq::tls::TlsConfig;
use ureq::{Agent, Error};

use vpmu_profile::symbols::{build_id_of, hex};

use crate::text::inert;

const LARGEST_FILE: u64 = 2 << 30;
const TIME_TO_CONNECT: Duration = Duration::from_secs(10);
/// A server may have to unpack a package first.
const TIME_TO_ANSWER: Duration = Duration::from_secs(90);
const TIME_TO_SEND: Duration = Duration::from_secs(900);
/// How long an empty file in the cache stands for "no server has it".
const MISS_LIFETIME: Duration = Duration::from_secs(600);

pub(crate) struct Client {
    servers: Vec<String>,
    cache: PathBuf,
    agent: Agent,
}

impl Client {
    /// `None` unless the user has named servers.
    pub(crate) fn from_environment() -> Option<Self> {
        let servers = env::var("DEBUGINFOD_URLS").ok()?;
        // elfutils also has words here that set its policy on signatures.
        let servers = servers
            .split_whitespace()
            .filter(|word| !word.starts_with("ima:"));
        let servers = Vec::from_iter(servers.map(|url| match url.contains("://") {
            true => url.trim_end_matches('/').to_owned(),
            false => format!("http://{}", url.trim_end_matches('/')),
        }));
        let path = |name| {
            env::var_os(name)
                .filter(|value| !value.is_empty())
                .map(PathBuf::from)
        };
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let cache =
            path("DEBUGINFOD_CACHE_PATH").or_else(|| Some(caches?.join("debuginfod_client")))?;
        #[allow(
            deprecated,
            reason = "the broker has ring already, and the other provider is large"
        )]
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .timeout_connect(Some(TIME_TO_CONNECT))
            .timeout_recv_response(Some(TIME_TO_ANSWER))
            .timeout_recv_body(Some(TIME_TO_SEND));
        let agent = config.build().into();
        (!servers.is_empty()).then_some(Self {
            servers,
            cache,
            agent,
        })
    }

    /// The debug file of this build. A server that fails is not asked again.
    pub(crate) fn fetch(&mut self, build: &[u8]) -> Option<PathBuf> {
        let is_right = |path: &Path| build_id_of(path).as_deref() == Some(build);
        let id = hex(build);
        let path = self.cache.join(&id).join("debuginfo");
        if let Ok(file) = path.metadata() {
            let age = file.modified().ok().and_then(|time| time.elapsed().ok());
            if is_right(&path) || file.len() == 0 && age < Some(MISS_LIFETIME) {
                return (file.len() > 0).then_some(path);
            }
        }
        let mut have_all_answered = !self.servers.is_empty();
        for server in self.servers.clone() {
            match self.download(&format!("{server}/buildid/{id}/debuginfo"), &path, is_right) {
                Ok(()) => return Some(path),
                Err(Error::StatusCode(404)) => {}
                Err(error) => {
                    log::warn!(
                        "cannot fetch debug files from {} into {} ({}), so some names and lines may \
                         be missing; correct or unset DEBUGINFOD_URLS",
                        inert(&server),
                        self.cache.display(),
                        inert(&error.to_string()),
                    );
                    self.servers.retain(|other| *other != server);
                    have_all_answered = false;
                }
            }
        }
        if have_all_answered {
            let _ = fs::create_dir_all(self.cache.join(id)).and_then(|()| File::create(path));
        }
        None
    }

    fn download(
        &self,
        url: &str,
        path: &Path,
        is_right: impl Fn(&Path) -> bool,
    ) -> Result<(), Error> {
        let mut response = self.agent.get(url).call()?;
        log::info!("fetching {}", inert(url));
        let folder = path.parent().unwrap_or(&self.cache);
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        io::copy(
            &mut response
                .body_mut()
                .with_config()
                .limit(LARGEST_FILE)
                .reader(),
            &mut file,
        )?;
        if !is_right(file.path()) {
            return Err(io::Error::other("it sent something other than that build's file").into());
        }
        file.persist(path).map_err(io::Error::from)?;
        Ok(())
    }
}
