//! From records to the digests of their keys.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::canonical::{ABSENT, Ignore, NOTHING, NULL, Speller, put_sized};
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
        let (mut speller, mut missing) = (Speller::default(), 0);
        let (mut origin, mut prefix, mut suffix) = (None, Vec::new(), Vec::new());
        let digests = chunk.records().map(|record| {
            if !origin.is_some_and(|origin| Arc::ptr_eq(origin, record.origin)) {
                origin = Some(record.origin);
                (prefix, suffix) = self.around(record.origin, &mut speller);
            }
            speller.out.clear();
            speller.out.extend_from_slice(&prefix);
            if self.put_key(&record, &mut speller).is_none() {
                missing += 1;
                return NO_DIGEST;
            }
            speller.out.extend_from_slice(&suffix);
            xxh3_128_with_seed(&speller.out, seed).to_be_bytes()
        });
        (digests.collect(), missing)
    }

    /// What an origin adds before and after the key of each of its records.
    fn around(&self, origin: &Origin, speller: &mut Speller) -> (Vec<u8>, Vec<u8>) {
        speller.out.clear();
        if self.spec.origin {
            put_sized(&mut speller.out, b'g', &origin.tag);
            if !origin.context.is_empty() {
                speller.put(&origin.context, &NOTHING, None);
            }
        }
        let middle = speller.out.len();
        if self.spec.fields.is_empty() && !origin.context.is_empty() {
            // The context says who is speaking, so it is never masked.
            speller.put(&origin.context, &self.ignore, None);
        }
        (speller.out[..middle].to_vec(), speller.out[middle..].to_vec())
    }

    #[inline]
    fn put_key(&self, record: &Record, speller: &mut Speller) -> Option<()> {
        if record.body.is_empty() {
            return None;
        }
        if self.spec.fields.is_empty() {
            speller.put(record.body, &self.ignore, self.masks.as_deref());
        }
        for path in &self.spec.fields {
            match (paths::read(record, path), self.spec.missing) {
                (Some(value), _) => speller.put(&value, &NOTHING, self.masks.as_deref()),
                (None, Missing::Pass) => return None,
                (None, Missing::Null) => speller.out.push(NULL),
                (None, Missing::Distinct) => speller.out.push(ABSENT),
            }
        }
        Some(())
    }
}
