//! The algorithms. Stored records depend on every detail here.
//!
//! ```text
//! subkey(purpose) = HMAC-SHA-256(key, "tower-idempotency " purpose)
//! id              = the first 4 bytes of subkey("id")
//! encrypted       = nonce (24, random), XChaCha20-Poly1305 under subkey("envelope"), tag (16)
//! keyed digest    = id, check, the first 16 bytes of the request's digest XOR mask
//! check           = the first 12 bytes of HMAC(subkey("fingerprint"), storage key, fingerprint)
//! mask            = the first 16 bytes of HMAC(subkey("fingerprint"), check)
//! ```
//!
//! The keyed digest is a synthetic-IV encryption and not only a MAC. Steps' keys come from the
//! request's digest, so that no change of key changes them, and an operator must be able to find them.

use std::array;

use chacha20poly1305::{
    XChaCha20Poly1305,
    aead::{Aead, AeadInOut, Payload},
};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::cipher::{Cipher, KeyId};
use crate::{
    record::fingerprint::{Fingerprint, KEYED},
    store::StorageKey,
};

pub(super) struct Key {
    id: KeyId,
    envelope: XChaCha20Poly1305,
    fingerprint: Hmac<Sha256>,
}

impl Key {
    pub(super) fn derive(secret: &[u8; 32]) -> Self {
        let subkey = |purpose: &[u8]| -> [u8; 32] {
            mac(&hmac_under(secret), &[b"tower-idempotency ", purpose])
        };
        Self {
            id: KeyId(first(&subkey(b"id"))),
            envelope: XChaCha20Poly1305::new(&subkey(b"envelope").into()),
            fingerprint: hmac_under(&subkey(b"fingerprint")),
        }
    }

    /// Masks a short digest, or unmasks it.
    fn mask(&self, check: &[u8], digest: &[u8]) -> [u8; 16] {
        let mask = mac(&self.fingerprint, &[check]);
        array::from_fn(|index| digest[index] ^ mask[index])
    }
}

impl Cipher for Key {
    fn id(&self) -> KeyId {
        self.id
    }

    fn encrypt(&self, context: &[u8], payload: &[u8], out: &mut Vec<u8>) {
        let nonce: [u8; 24] = crate::random::bytes();
        out.extend_from_slice(&nonce);
        let start = out.len();
        out.extend_from_slice(payload);
        let payload = (&mut out[start..]).into();
        let sealed = (self.envelope).encrypt_inout_detached(&nonce.into(), context, payload);
        match sealed {
            Ok(tag) => out.extend_from_slice(tag.as_ref()),
            // Only past 256 GiB. What is left then cannot be decrypted, and so is refused.
            Err(_) => out.truncate(start),
        }
    }

    fn decrypt(&self, context: &[u8], encrypted: &[u8]) -> Option<Vec<u8>> {
        let (nonce, msg) = encrypted.split_first_chunk::<24>()?;
        let aad = context;
        self.envelope
            .decrypt(nonce.into(), Payload { msg, aad })
            .ok()
    }

    fn hide(&self, record: &StorageKey, request: &Fingerprint) -> Fingerprint {
        let check = mac(&self.fingerprint, &[record.as_bytes(), request.as_bytes()]);
        let mut digest = [0; 32];
        digest[..4].copy_from_slice(&self.id.0);
        digest[4..16].copy_from_slice(&check[..12]);
        digest[16..].copy_from_slice(&self.mask(&check[..12], request.digest()));
        Fingerprint::new(request.version() | KEYED, digest)
    }

    fn reveal(&self, keyed: &Fingerprint) -> [u8; 16] {
        self.mask(&keyed.digest()[4..16], &keyed.digest()[16..])
    }
}

fn hmac_under(key: &[u8; 32]) -> Hmac<Sha256> {
    // HMAC pads a key with zeros to one block, so this is HMAC under the 32 bytes.
    let mut block = [0; 64];
    block[..32].copy_from_slice(key);
    Hmac::new(&block.into())
}

fn mac(keyed: &Hmac<Sha256>, parts: &[&[u8]]) -> [u8; 32] {
    let state = parts.iter().fold(keyed.clone(), Mac::chain_update);
    state.finalize().into_bytes().into()
}

fn first<const N: usize>(bytes: &[u8]) -> [u8; N] {
    array::from_fn(|index| bytes[index])
}
