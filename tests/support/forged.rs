//! Writes records that the layer never would: golden, damaged and old ones. It follows
//! docs/formats.md and shares no code with the library, so it also pins those layouts.

use std::time::{Duration, SystemTime};

use prost::Message;
use tower_idempotency::{
    MemoryStore, Store,
    store::{Bytes, Entry, Expiry, Fingerprint, Lease, Purpose, ScopedKey, Write, Written},
};

const TTL: Duration = Duration::from_secs(600);
const OWNER: [u8; 16] = [7; 16];

/// The first attempt's record, with no route. Without a response it is abandoned.
#[derive(Clone)]
pub(crate) struct Forged {
    key: ScopedKey,
    fingerprint: Fingerprint,
    response: Option<Vec<u8>>,
    /// Each one's name and value. With any, the record is resumable.
    steps: Vec<[Vec<u8>; 2]>,
}

/// Some of the fields in a head.
#[derive(Message)]
pub(crate) struct Fields {
    #[prost(uint32, tag = "1")]
    pub(crate) least_reader: u32,
    #[prost(uint32, tag = "2")]
    pub(crate) state: u32,
    #[prost(bytes, tag = "3")]
    key: Vec<u8>,
    #[prost(uint32, tag = "5")]
    pub(crate) target: u32,
    #[prost(bytes, tag = "6")]
    fingerprint: Vec<u8>,
    #[prost(fixed32, optional, tag = "7")]
    key_id: Option<u32>,
    #[prost(uint32, tag = "8")]
    attempt: u32,
    #[prost(fixed64, tag = "9")]
    owner: u64,
    #[prost(uint64, tag = "10")]
    response_length: u64,
    #[prost(bool, tag = "12")]
    is_resumable: bool,
    #[prost(uint32, tag = "13")]
    entries: u32,
}

#[derive(Message)]
struct Step {
    #[prost(bytes, tag = "1")]
    name: Vec<u8>,
    #[prost(bytes, tag = "2")]
    value: Vec<u8>,
}

/// What an SQL store makes of an old row.
#[derive(Message)]
struct OldColumns {
    #[prost(int64, tag = "1")]
    format: i64,
    #[prost(int64, tag = "2")]
    attempt: i64,
    #[prost(bytes, tag = "3")]
    fingerprint: Vec<u8>,
    #[prost(bytes, tag = "4")]
    owner: Vec<u8>,
    #[prost(bytes, tag = "6")]
    scoped_key: Vec<u8>,
    #[prost(bytes, optional, tag = "7")]
    response: Option<Vec<u8>>,
}

impl Fields {
    pub(crate) fn in_head(head: &[u8]) -> Self {
        Self::decode_length_delimited(&head[5..]).unwrap()
    }
}

impl Forged {
    pub(crate) fn new(key: &ScopedKey, fingerprint: Fingerprint) -> Self {
        Self {
            key: key.clone(),
            fingerprint,
            response: None,
            steps: Vec::new(),
        }
    }

    /// With the entry's key and fingerprint, and nothing else of it.
    pub(crate) fn like(entry: &Entry) -> Self {
        Self::new(&entry.key, *entry.record.fingerprint())
    }

    pub(crate) fn with_response(mut self, envelope: &[u8]) -> Self {
        self.response = Some(envelope.to_vec());
        self
    }

    pub(crate) fn with_step(mut self, name: &[u8], envelope: &[u8]) -> Self {
        self.steps.push([name.to_vec(), envelope.to_vec()]);
        self
    }

    /// A store that holds it in today's format.
    pub(crate) async fn store(&self) -> MemoryStore {
        self.store_as(self.head(&[]), self.entries()).await
    }

    /// A store that holds these bytes under its key, with a lease that has ended.
    pub(crate) async fn store_as(&self, head: Vec<u8>, entries: Vec<Bytes>) -> MemoryStore {
        let mut write = Write::new(Purpose::Start, head.into(), Expiry::In(TTL));
        (write.lease, write.appends) = (Lease::For(Duration::ZERO), entries);
        let store = MemoryStore::new();
        let written = store.write(&self.key.storage_key(), None, &write).await;
        assert_eq!(written.unwrap(), Written::Yes);
        store
    }

    /// Its head, with a correct checksum. `overrides` follows its own fields, and so replaces them.
    pub(crate) fn head(&self, overrides: &[u8]) -> Vec<u8> {
        let (fingerprint, response) = (self.fingerprint.as_bytes(), self.response.as_deref());
        let key_id = u32::from_le_bytes(*fingerprint[1..].first_chunk().unwrap());
        let fields = Fields {
            least_reader: 1,
            state: if response.is_some() { 4 } else { 1 },
            key: self.key.as_bytes().to_vec(),
            target: 0,
            fingerprint: fingerprint.to_vec(),
            key_id: (fingerprint[0] >= 0x80).then_some(key_id),
            attempt: 1,
            owner: 7,
            response_length: response.unwrap_or_default().len() as u64,
            is_resumable: !self.steps.is_empty(),
            entries: self.steps.len() as u32,
        };
        let fields = [&fields.encode_to_vec(), overrides].concat();
        let mut covered = Vec::new();
        prost::encode_length_delimiter(fields.len(), &mut covered).unwrap();
        covered.extend(fields);
        let checksum = crc32fast::hash(&covered).to_be_bytes();
        [&[3][..], &checksum, &covered, response.unwrap_or_default()].concat()
    }

    pub(crate) fn entries(&self) -> Vec<Bytes> {
        let encode = |[name, value]: [Vec<u8>; 2]| Step { name, value }.encode_to_vec().into();
        self.steps.iter().cloned().map(encode).collect()
    }

    /// As version 0.1 kept it in Redis.
    pub(crate) fn old_value(&self) -> Vec<u8> {
        let (kind, measure, tail) = match &self.response {
            Some(response) => (b'C', response.len() as u64, &response[..]),
            None => (b'O', TTL.as_millis() as u64, &OWNER[..]),
        };
        let began = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
        let key = self.old_key();
        let parts = [
            &[self.old_format(), kind][..],
            &OWNER,
            &1_u32.to_be_bytes(),
            &began.to_be_bytes(),
            &[0; 4],
            self.fingerprint.as_bytes(),
            &measure.to_be_bytes(),
            &(key.len() as u32).to_be_bytes(),
            &key,
            tail,
        ];
        seal_old_value(parts.concat())
    }

    /// As an SQL store hands on a row of version 0.1.
    pub(crate) fn old_columns(&self) -> Vec<u8> {
        let columns = OldColumns {
            format: self.old_format().into(),
            attempt: 1,
            fingerprint: self.fingerprint.as_bytes().to_vec(),
            owner: OWNER.to_vec(),
            scoped_key: self.old_key(),
            response: self.response.clone(),
        };
        [vec![0xff], columns.encode_to_vec()].concat()
    }

    fn old_format(&self) -> u8 {
        if self.steps.is_empty() { 1 } else { 2 }
    }

    /// In format 2 the steps stand in front of the key.
    fn old_key(&self) -> Vec<u8> {
        let mut field = Vec::new();
        if !self.steps.is_empty() {
            field.extend((self.steps.len() as u32).to_be_bytes());
        }
        for part in self.steps.as_flattened() {
            field.extend((part.len() as u32).to_be_bytes());
            field.extend(part);
        }
        [&field, self.key.as_bytes()].concat()
    }
}

/// Gives an old value the correct checksum, unless it is too short for what it says that it holds.
pub(crate) fn seal_old_value(mut value: Vec<u8>) -> Vec<u8> {
    let checksum = || {
        let key_length = u32::from_be_bytes(*value.get(75..)?.first_chunk()?);
        let rest = value.get(34..79 + key_length as usize)?;
        let start = &value[usize::from(value[0] == 1)..2];
        Some(crc32fast::hash(&[start, rest].concat()))
    };
    if let Some(checksum) = checksum() {
        value[30..34].copy_from_slice(&checksum.to_be_bytes());
    }
    value
}

/// `bytes` with each bit flipped in turn, cut at each length, and one byte longer.
pub(crate) fn alterations(bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let flipped = (0..8 * bytes.len()).map(|bit| {
        let mut altered = bytes.to_vec();
        altered[bit / 8] ^= 1 << (bit % 8);
        altered
    });
    let cut = (0..bytes.len()).map(|length| bytes[..length].to_vec());
    flipped.chain(cut).chain([[bytes, &[0]].concat()])
}
