//! The embedded store. A write is on the disk, whole, before it returns.
//!
//! The file is read once and checked, and reads are then served from memory. So a failing disk
//! costs only the writes, and the first write that works again stores every record.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use nix::fcntl::{FallocateFlags, fallocate};
use redb::backends::InMemoryBackend;
use redb::{
    Builder, Database, ReadableDatabase, ReadableTable, StorageBackend, TableDefinition, TableError,
};
use tokio::sync::Mutex;

use crate::Error;

const FILE: &str = "store.redb";
const RECORDS: TableDefinition<&str, &[u8]> = TableDefinition::new("records");
const HOST: &str = "host";
const CACHE_BYTES: usize = 1 << 20;
/// Beyond the file's end, for it to grow into while its disk is full.
const SPARE_BYTES: u64 = 4 << 20;

pub(super) type Records = BTreeMap<String, Vec<u8>>;

pub(super) struct Local {
    path: PathBuf,
    /// As last stored.
    records: RefCell<Records>,
    /// `None` until a write has worked. After one has failed, redb has to open its file again.
    database: Mutex<Option<Database>>,
    /// Keeps a second broker out even then.
    _folder: File,
}

impl Local {
    pub(super) async fn open(folder: &Path) -> Result<Self, Error> {
        let path = folder.join(FILE);
        let local = Self {
            _folder: lock(folder)?,
            records: read(&path)?.into(),
            database: Mutex::default(),
            path,
        };
        match local.put(Vec::new()).await {
            Err(error @ Error::Store(_)) => log::warn!("{error}"),
            outcome => outcome?,
        }
        Ok(local)
    }

    /// Reads the store in `folder`, and changes nothing.
    pub(super) fn peek(folder: &Path) -> Result<Records, Error> {
        if !folder.join(FILE).exists() {
            return Ok(Records::new());
        }
        let _folder = lock(folder)?;
        read(&folder.join(FILE))
    }

    /// A name that is made up once. Host names are not unique enough to hold grants by.
    pub(super) async fn host_name(&self) -> Result<String, Error> {
        if let Some((_, name)) = self.scan(HOST).pop() {
            return Ok(String::from_utf8_lossy(&name).into());
        }
        let name = fs::read_to_string("/proc/sys/kernel/random/uuid")?
            .trim()
            .to_owned();
        self.put(vec![(HOST.into(), name.clone().into())]).await?;
        Ok(name)
    }

    pub(super) fn scan(&self, prefix: &str) -> Vec<(String, Vec<u8>)> {
        let records = self.records.borrow();
        (records.range(prefix.to_owned()..))
            .take_while(|(key, _)| key.starts_with(prefix))
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect()
    }

    /// With no changes, it only makes good a write that failed: part of that may be in the file.
    pub(super) async fn put(&self, changes: Vec<(String, Vec<u8>)>) -> Result<(), Error> {
        let mut slot = self.database.lock().await;
        let mut records = match &*slot {
            Some(_) if changes.is_empty() => return Ok(()),
            Some(_) => Records::new(),
            None => self.records.borrow().clone(),
        };
        records.extend(changes);
        let (path, database) = (self.path.clone(), slot.take());
        let work = move || write(&path, database, &records).map(|database| (database, records));
        match (tokio::task::spawn_blocking(work).await).map_err(io::Error::other)? {
            Ok((database, records)) => {
                *slot = Some(database);
                self.records.borrow_mut().extend(records);
                Ok(())
            }
            Err(redb::Error::DatabaseAlreadyOpen) => Err(Error::InUse(self.path.clone())),
            Err(redb::Error::Corrupted(why)) => Err(Error::Store(format!(
                "{} has been damaged ({why}); move it away, and the broker writes it afresh",
                self.path.display()
            ))),
            Err(error) => Err(Error::Store(format!(
                "cannot write {}: {error}; make room on its disk, or mend that, and the broker \
                 goes on by itself",
                self.path.display()
            ))),
        }
    }
}

fn lock(folder: &Path) -> Result<File, Error> {
    let file = File::open(folder).map_err(|error| Error::State(folder.into(), error))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(Error::InUse(folder.into())),
        // Some file systems have no locks.
        _ => Ok(file),
    }
}

/// Without the check, redb trusts a damaged file, or panics on it.
fn checking() -> Builder {
    let mut builder = Database::builder();
    builder
        .set_cache_size(CACHE_BYTES)
        .set_check_integrity_on_open(true);
    builder
}

fn read(path: &Path) -> Result<Records, Error> {
    let name = path.display();
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            log::info!("{name} is new: it has no usage, and nothing from `quota set`");
            return Ok(Records::new());
        }
        bytes => bytes.map_err(|error| Error::Read(path.into(), error))?,
    };
    let records = parse(&bytes).map_err(|error| {
        Error::Store(format!(
            "{name} is damaged ({}); put a backup in its place, or move it away to start without \
             the usage and the `quota set` keys that it held",
            error.to_string().replace(char::is_control, " ")
        ))
    })?;
    if records.is_empty() {
        log::warn!("{name} is empty: any usage and `quota set` keys that it held are gone");
    }
    Ok(records)
}

/// Opening a database writes to it, so this opens a copy.
fn parse(bytes: &[u8]) -> Result<Records, redb::Error> {
    let copy = InMemoryBackend::new();
    (copy.set_len(bytes.len() as u64))
        .and_then(|()| copy.write(0, bytes))
        .map_err(io::Error::other)?;
    let database = checking().create_with_backend(copy)?;
    let table = match database.begin_read()?.open_table(RECORDS) {
        Err(TableError::TableDoesNotExist(_)) => return Ok(Records::new()),
        table => table?,
    };
    let record = |entry| {
        let (key, value): (redb::AccessGuard<&str>, redb::AccessGuard<&[u8]>) = entry?;
        Ok((key.value().into(), value.value().into()))
    };
    table
        .iter()?
        .map::<Result<_, redb::Error>, _>(record)
        .collect()
}

fn write(path: &Path, open: Option<Database>, records: &Records) -> Result<Database, redb::Error> {
    let database = open.map_or_else(|| checking().create(path), Ok)?;
    let transaction = database.begin_write()?;
    let mut table = transaction.open_table(RECORDS)?;
    for (key, value) in records {
        table.insert(&**key, &**value)?;
    }
    drop(table);
    transaction.commit()?;
    // redb takes a damaged last commit for one that a crash cut short, and goes back to the one
    // before without a word. So that one has the same records.
    database.begin_write()?.commit()?;
    // Not every file system can, and this is no reason to fail a write that has worked.
    let _ = reserve_space(path);
    Ok(database)
}

fn reserve_space(path: &Path) -> io::Result<()> {
    let file = File::options().write(true).open(path)?;
    let size = file.metadata()?.len() + SPARE_BYTES;
    Ok(fallocate(
        file,
        FallocateFlags::FALLOC_FL_KEEP_SIZE,
        0,
        size as i64,
    )?)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: usize = 4096;

    /// A store's records, and its bytes as a killed broker and a stopped one leave them.
    fn stores() -> (Records, [Vec<u8>; 2]) {
        let folder = tempfile::tempdir().unwrap();
        let (path, mut records, mut database) = (folder.path().join(FILE), Records::new(), None);
        for round in 0..40 {
            let change = Records::from([
                (format!("usage/{}", round % 25), vec![round; 300]),
                ("policy".into(), format!("counters = {round}").into()),
            ]);
            database = Some(write(&path, database, &change).unwrap());
            records.extend(change);
        }
        let killed = fs::read(&path).unwrap();
        drop(database);
        (records, [killed, fs::read(&path).unwrap()])
    }

    #[test]
    fn a_damaged_store_is_right_or_refused() {
        let (records, stores) = stores();
        for whole in stores {
            assert_eq!(parse(&whole).unwrap(), records);
            let mut refusals = 0;
            let mut try_with = |damage: &dyn Fn(&mut Vec<u8>)| {
                let mut bytes = whole.clone();
                damage(&mut bytes);
                match parse(&bytes) {
                    Ok(read) => assert_eq!(read, records),
                    Err(_) => refusals += 1,
                }
            };
            let is_used = |start: &usize| whole[*start..][..PAGE].iter().any(|&byte| byte != 0);
            for start in (0..whole.len()).step_by(PAGE).filter(is_used) {
                for fill in [0, 0xff] {
                    try_with(&|bytes| bytes[start..][..PAGE].fill(fill));
                }
                for offset in [0, 2, 9, 333] {
                    try_with(&|bytes| bytes[start + offset] ^= 1);
                }
                try_with(&|bytes| bytes.truncate(start + 100));
            }
            // The header's flags and commit slots.
            for bit in (0..320 * 8).filter(|bit| bit / 8 < 64 || bit % 8 == 0) {
                try_with(&|bytes| bytes[bit / 8] ^= 1 << (bit % 8));
            }
            assert!(refusals > 20, "{refusals}");
        }
    }
}
