//! Computes the digest of each record's key.

use std::sync::Arc;

use foldhash::HashMap;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::records::chunk::Chunk;
use crate::text::canonical::{ABSENT, Canonicalizer, Ignore, NOTHING, NULL, masks_of_field, put_sized};
use crate::text::masks::Masks;
use crate::types::{Digest, KeySpec, Missing, NO_DIGEST, Origin, Path, Record, Step};
use crate::values::paths::{self, Locator};
use crate::values::walk::{self, Kind};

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

/// A key of many fields, such as those that name a source, is mostly the same bytes from one record to the next.
/// So the top-level members in which those fields could be are hashed first, and each key is built only once.
struct Repeats<'k> {
    /// The first step of each field. A flat key that spells a field also starts with that.
    names: Vec<&'k [u8]>,
    initials: [bool; 256],
    members: Vec<u8>,
    digests: HashMap<u128, Digest>,
}

impl<'k> Repeats<'k> {
    const LEAST_FIELDS: usize = 8;

    fn new(fields: &'k [Path]) -> Option<Self> {
        let name = |path: &'k Path| if let Some(Step::Key(name)) = path.first() { Some(&name[..]) } else { None };
        let mut names: Vec<_> =
            fields.iter().map(name).collect::<Option<_>>().filter(|_| fields.len() >= Self::LEAST_FIELDS)?;
        names.dedup();
        let mut initials = [false; 256];
        for name in &names {
            initials[usize::from(*name.first()?)] = true;
        }
        Some(Self { names, initials, members: Vec::new(), digests: HashMap::default() })
    }

    /// Records of one origin that get the same number have the same key.
    fn number(&mut self, record: &Record, seed: u64) -> Option<u128> {
        let (body, offsets) = (record.body, record.key_offsets);
        let head = walk::head(body, 0).ok().filter(|head| head.kind == Kind::Map)?;
        let mut at = head.start;
        self.members.clear();
        for index in 0..head.length {
            let key = walk::text(body.get(at..)?)?;
            let end = match offsets.get(index + 1) {
                Some(&next) => next.into(),
                None => walk::skip(body, walk::skip(body, at).ok()?).ok()?,
            };
            if key.first().is_some_and(|&initial| self.initials[usize::from(initial)])
                && self.names.iter().any(|name| name[0] == key[0] && key.starts_with(name))
            {
                self.members.extend_from_slice(body.get(at..end)?);
            }
            at = end;
        }
        Some(xxh3_128_with_seed(&self.members, seed))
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
        let mut repeats = Repeats::new(&self.spec.fields);
        let digests = chunk.records().map(|record| {
            if !origin.is_some_and(|origin| Arc::ptr_eq(origin, record.origin)) {
                origin = Some(record.origin);
                (prefix, suffix) = self.around(record.origin, &mut ignorer, &mut canonicalizer);
                repeats.iter_mut().for_each(|repeats| repeats.digests.clear());
            }
            let known =
                repeats.as_mut().and_then(|repeats| Some((repeats.number(&record, seed)?, &mut repeats.digests)));
            if let Some(digest) = known.as_ref().and_then(|(number, digests)| digests.get(number)) {
                return *digest;
            }
            canonicalizer.out.clear();
            canonicalizer.out.extend_from_slice(&prefix);
            if self.put_key(&record, &mut ignorer, &mut canonicalizer).is_none() {
                missing += 1;
                return NO_DIGEST;
            }
            canonicalizer.out.extend_from_slice(&suffix);
            let digest = xxh3_128_with_seed(&canonicalizer.out, seed).to_be_bytes();
            if let Some((number, digests)) = known {
                digests.insert(number, digest);
            }
            digest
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
        let width = self.spec.endpoint_fields;
        let (common, ends) = self.spec.fields.split_at(self.spec.fields.len().saturating_sub(2 * width));
        self.put_fields(record, common, canonicalizer)?;
        if let Some((one, other)) = ends.split_at_checked(width).filter(|_| width > 0) {
            let start = canonicalizer.out.len();
            self.put_fields(record, one, canonicalizer)?;
            let middle = canonicalizer.out.len() - start;
            self.put_fields(record, other, canonicalizer)?;
            let both = &mut canonicalizer.out[start..];
            if both[..middle] > both[middle..] {
                both.rotate_left(middle);
            }
        }
        Some(())
    }

    #[inline]
    fn put_fields(&self, record: &Record, fields: &[Path], canonicalizer: &mut Canonicalizer) -> Option<()> {
        for path in fields {
            match (paths::read(record, path), self.spec.missing) {
                (Some(value), _) => {
                    let name = if let Some(Step::Key(name)) = path.last() { Some(&name[..]) } else { None };
                    canonicalizer.put(&value, &NOTHING, masks_of_field(self.masks.as_deref(), name, &value));
                }
                (None, Missing::Pass) => return None,
                (None, Missing::Null) => canonicalizer.out.push(NULL),
                (None, Missing::Distinct) => canonicalizer.out.push(ABSENT),
            }
        }
        Some(())
    }
}
