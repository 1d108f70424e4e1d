//! The embedded store. A write is on the disk, whole, before it returns.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use redb::{Database, DatabaseError, ReadableDatabase, ReadableTable, TableDefinition, TableError};

use crate::Error;

const RECORDS: TableDefinition<&str, &[u8]> = TableDefinition::new("records");
const HOST: &str = "host";
const CACHE_BYTES: usize = 1 << 20;

pub(super) struct Local(Arc<Database>);

fn failure(error: impl ToString) -> Error {
    Error::Store(error.to_string())
}

impl Local {
    pub(super) fn open(path: &Path) -> Result<Self, Error> {
        match Database::builder().set_cache_size(CACHE_BYTES).create(path) {
            Ok(database) => Ok(Self(database.into())),
            Err(DatabaseError::DatabaseAlreadyOpen) => Err(Error::InUse(path.into())),
            Err(error) => Err(failure(format_args!("{}: {error}", path.display()))),
        }
    }

    /// A name that is made up once. Host names are not unique enough to hold grants by.
    pub(super) async fn host_name(&self) -> Result<String, Error> {
        if let Some((_, name)) = self.scan(HOST)?.pop() {
            return Ok(String::from_utf8_lossy(&name).into());
        }
        let name = fs::read_to_string("/proc/sys/kernel/random/uuid")?
            .trim()
            .to_owned();
        self.put(vec![(HOST.into(), name.clone().into())]).await?;
        Ok(name)
    }

    pub(super) fn scan(&self, prefix: &str) -> Result<Vec<(String, Vec<u8>)>, Error> {
        let table = match self.0.begin_read().map_err(failure)?.open_table(RECORDS) {
            Err(TableError::TableDoesNotExist(_)) => return Ok(Vec::new()),
            table => table.map_err(failure)?,
        };
        let mut records = Vec::new();
        for entry in table.range(prefix..).map_err(failure)? {
            let (key, value) = entry.map_err(failure)?;
            if !key.value().starts_with(prefix) {
                break;
            }
            records.push((key.value().into(), value.value().into()));
        }
        Ok(records)
    }

    pub(super) async fn put(&self, records: Vec<(String, Vec<u8>)>) -> Result<(), Error> {
        let database = self.0.clone();
        let write = move || -> Result<(), redb::Error> {
            let transaction = database.begin_write()?;
            let mut table = transaction.open_table(RECORDS)?;
            for (key, value) in &records {
                table.insert(&**key, &**value)?;
            }
            drop(table);
            Ok(transaction.commit()?)
        };
        tokio::task::spawn_blocking(write)
            .await
            .map_err(failure)?
            .map_err(failure)
    }
}
