//! Computes the digest of each record's key.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::canonical::{ABSENT, Canonicalizer, Ignore, NOTHING, NULL, put_sized};
use crate::chunk::Chunk;
use crate::masks::Masks;
use crate::paths::{self, Locator};
use crate::types::{Digest, KeySpec, Missing, NO_DIGEST, Origin, Path, Record};

pub struct Keyer {
    spec: KeySpec,
    ignore: Ignore,
    masks: Option<Arc<Masks>>,
}

/// Leaves out the paths in `ignore`. It looks for flat keys only once it has met one that may be theirs.
struct Ignorer<'k> {
    nested: &'k Ignore,
    locators: Vec<Locator<'k>>,
    /// The paths as the last map spelled them, each empty until it is found, and those as a tree.
    spelled: Vec<Path>,
    tree: Ignore,
}

impl<'k> Ignorer<'k> {
    fn new(paths: &'k [Path], nested: &'k Ignore) -> Self {
        let locators = paths.iter().map(|path| Locator::new(path)).collect();
        Self { nested, locators, spelled: vec![Path::new(); paths.len()], tree: Ignore::default() }
    }

    #[inline]
    fn put(&mut self, map: &[u8], masks: Option<&Masks>, canonicalizer: &mut Canonicalizer) {
        let start = canonicalizer.out.len();
        if !canonicalizer.met_flat_key {
            canonicalizer.put(map, self.nested, masks);
        }
        if canonicalizer.met_flat_key {
            canonicalizer.out.truncate(start);
            canonicalizer.put(map, self.spelled_in(map), masks);
        }
    }

    fn spelled_in(&mut self, map: &[u8]) -> &Ignore {
        let mut changed = false;
        for (locator, known) in self.locators.iter_mut().zip(&mut self.spelled) {
            // Where a path finds nothing, no spelling of it does, so the last one can stay.
            if let Some(path) = locator.in_map(map).filter(|path| path != known) {
                (*known, changed) = (path.to_vec(), true);
            }
        }
        if changed {
            self.tree = Ignore::new(&self.spelled);
        }
        &self.tree
    }
}

impl Keyer {
    pub fn new(spec: KeySpec, masks: Option<Arc<Masks>>) -> Self {
        Self { ignore: Ignore::new(&spec.ignore), spec, masks }
    }

    /// The digests of the chunk's keys, and how many records have none.
    pub fn digest(&self, chunk: &Chunk, seed: u64) -> (Vec<Digest>, usize) {
        let (mut canonicalizer, mut missing) = (Canonicalizer::default(), 0);
        let (mut origin, mut prefix, mut suffix) = (None, Vec::new(), Vec::new());
        let mut ignorer = Ignorer::new(&self.spec.ignore, &self.ignore);
        let digests = chunk.records().map(|record| {
            if !origin.is_some_and(|origin| Arc::ptr_eq(origin, record.origin)) {
                origin = Some(record.origin);
                (prefix, suffix) = self.around(record.origin, &mut ignorer, &mut canonicalizer);
            }
            canonicalizer.out.clear();
            canonicalizer.out.extend_from_slice(&prefix);
            if self.put_key(&record, &mut ignorer, &mut canonicalizer).is_none() {
                missing += 1;
                return NO_DIGEST;
            }
            canonicalizer.out.extend_from_slice(&suffix);
            xxh3_128_with_seed(&canonicalizer.out, seed).to_be_bytes()
        });
        (digests.collect(), missing)
    }

    /// What an origin adds before and after the key of each of its records.
    fn around(&self, origin: &Origin, ignorer: &mut Ignorer, canonicalizer: &mut Canonicalizer) -> (Vec<u8>, Vec<u8>) {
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
            ignorer.put(&origin.context, None, canonicalizer);
        }
        (canonicalizer.out[..middle].to_vec(), canonicalizer.out[middle..].to_vec())
    }

    #[inline]
    fn put_key(&self, record: &Record, ignorer: &mut Ignorer, canonicalizer: &mut Canonicalizer) -> Option<()> {
        if record.body.is_empty() {
            return None;
        }
        if self.spec.fields.is_empty() {
            ignorer.put(record.body, self.masks.as_deref(), canonicalizer);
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
