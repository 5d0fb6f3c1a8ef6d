//! Computes the digest of each record's key.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::canonical::{ABSENT, Canonicalizer, Ignore, NOTHING, NULL, put_sized};
use crate::chunk::Chunk;
use crate::masks::Masks;
use crate::paths;
use crate::types::{Digest, KeySpec, Missing, NO_DIGEST, Origin, Record};

pub struct Keyer {
    spec: KeySpec,
    ignore: Ignore,
    masks: Option<Arc<Masks>>,
}

impl Keyer {
    pub fn new(spec: KeySpec, masks: Option<Arc<Masks>>) -> Self {
        Self { ignore: Ignore::new(&spec.ignore), spec, masks }
    }

    /// The digests of the chunk's keys, and how many records have none.
    pub fn digest(&self, chunk: &Chunk, seed: u64) -> (Vec<Digest>, usize) {
        let (mut canonicalizer, mut missing) = (Canonicalizer::default(), 0);
        let (mut origin, mut prefix, mut suffix) = (None, Vec::new(), Vec::new());
        let digests = chunk.records().map(|record| {
            if !origin.is_some_and(|origin| Arc::ptr_eq(origin, record.origin)) {
                origin = Some(record.origin);
                (prefix, suffix) = self.around(record.origin, &mut canonicalizer);
            }
            canonicalizer.out.clear();
            canonicalizer.out.extend_from_slice(&prefix);
            if self.put_key(&record, &mut canonicalizer).is_none() {
                missing += 1;
                return NO_DIGEST;
            }
            canonicalizer.out.extend_from_slice(&suffix);
            xxh3_128_with_seed(&canonicalizer.out, seed).to_be_bytes()
        });
        (digests.collect(), missing)
    }

    /// What an origin adds before and after the key of each of its records.
    fn around(&self, origin: &Origin, canonicalizer: &mut Canonicalizer) -> (Vec<u8>, Vec<u8>) {
        canonicalizer.out.clear();
        if self.spec.origin {
            put_sized(&mut canonicalizer.out, b'g', &origin.tag);
            if !origin.context.is_empty() {
                canonicalizer.put(&origin.context, &NOTHING, None);
            }
        }
        let middle = canonicalizer.out.len();
        if self.spec.fields.is_empty() && !origin.context.is_empty() {
            // The context identifies the record's source, so it is never masked.
            canonicalizer.put(&origin.context, &self.ignore, None);
        }
        (canonicalizer.out[..middle].to_vec(), canonicalizer.out[middle..].to_vec())
    }

    #[inline]
    fn put_key(&self, record: &Record, canonicalizer: &mut Canonicalizer) -> Option<()> {
        if record.body.is_empty() {
            return None;
        }
        if self.spec.fields.is_empty() {
            canonicalizer.put(record.body, &self.ignore, self.masks.as_deref());
        }
        for path in &self.spec.fields {
            match (paths::read(record, path), self.spec.missing) {
                (Some(value), _) => canonicalizer.put(&value, &NOTHING, self.masks.as_deref()),
                (None, Missing::Pass) => return None,
                (None, Missing::Null) => canonicalizer.out.push(NULL),
                (None, Missing::Distinct) => canonicalizer.out.push(ABSENT),
            }
        }
        Some(())
    }
}
