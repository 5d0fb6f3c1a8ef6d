//! Entries by digest and by when they were last seen.
//!
//! They lie in dense slots. The index is linear hashing with chains: it splits or merges one bucket as an entry comes
//! or goes, so it never pauses to rehash and leaves no tombstones.

use std::array::from_fn;
use std::hash::BuildHasher;
use std::hint::select_unpredictable;

use foldhash::fast::RandomState;

use super::list::{Linked, Links, List, NONE, UNLINKED};
use super::paged::Paged;
use crate::types::Digest;
use crate::values::times::SECOND;

/// How many digests to prefetch at once.
pub const BLOCK: usize = 64;
/// How many links of a chain to prefetch.
const LINKS_FOLLOWED: usize = 3;

const UNREPORTED: u32 = u32::MAX;

/// The value of `Entry::seen` for an arrival time.
pub fn second_of(now_ns: i64) -> u32 {
    (now_ns / SECOND).clamp(0, i64::from(UNREPORTED - 1)) as u32
}

/// The existing bucket that is split to fill a new one.
fn split_by(new: u32) -> u32 {
    new ^ (1 << new.ilog2())
}

/// An entry may straddle two cache lines. `fetch` reads its first field and one of its last, and so fetches both.
#[repr(C)]
pub struct Entry {
    pub digest: Digest,
    /// On the rule's clock.
    pub opened: i64,
    pub copies: u64,
    recency: Links,
    next_in_bucket: u32,
    /// The second in which its latest copy arrived, or `UNREPORTED`.
    pub seen: u32,
}

const _: () = assert!(size_of::<Entry>() == 48);

impl Entry {
    /// Whether the entry has expired, but its count has yet to be written into the key's next record.
    pub fn is_unreported(&self) -> bool {
        self.seen == UNREPORTED
    }
}

impl Linked for Entry {
    fn links(&mut self) -> &mut Links {
        &mut self.recency
    }
}

#[derive(Default)]
pub struct Entries {
    pub slots: Paged<Entry>,
    buckets: Paged<u32>,
    /// Keeps a sender who knows the digest seed from aiming keys at one bucket.
    hasher: RandomState,
    /// The live entries and the unreported ones, each least recently seen first.
    lists: [List; 2],
}

impl Entries {
    #[inline]
    pub fn size_bytes(&self) -> usize {
        self.slots.size_bytes() + self.buckets.size_bytes()
    }

    pub fn oldest_live(&self) -> Option<u32> {
        self.lists[0].oldest()
    }

    /// The oldest unreported entry, or else the least recently seen live one.
    pub fn next_to_evict(&self) -> Option<u32> {
        self.lists[1].oldest().or(self.oldest_live())
    }

    #[inline(always)]
    fn bucket(&self, digest: &Digest) -> u32 {
        let count = self.buckets.len();
        let mask = u32::MAX >> (count | 1).leading_zeros();
        let wide = self.hasher.hash_one(u128::from_ne_bytes(*digest)) as u32 & mask;
        if wide < count { wide } else { wide & (mask >> 1) }
    }

    #[inline(always)]
    fn first_in_bucket(&self, digest: &Digest) -> u32 {
        self.buckets.get(self.bucket(digest)).copied().unwrap_or(NONE)
    }

    #[inline]
    pub fn find(&self, digest: &Digest) -> Option<u32> {
        let mut slot = self.first_in_bucket(digest);
        loop {
            let entry = self.slots.get(slot)?;
            if entry.digest == *digest {
                return Some(slot);
            }
            slot = entry.next_in_bucket;
        }
    }

    /// Fetch what admitting these digests will need, and return the slots that they are likely to be in.
    ///
    /// It goes in rounds whose reads do not depend on each other, so that their cache misses overlap.
    pub fn prefetch(&self, digests: &[Digest; BLOCK]) -> [u32; BLOCK] {
        let buckets = digests.each_ref().map(|digest| self.bucket(digest));
        let mut slots = self.buckets.gather(&buckets).map(|&slot| slot);
        for _ in 0..LINKS_FOLLOWED {
            let entries = self.fetch(&slots);
            for ((slot, entry), digest) in slots.iter_mut().zip(entries).zip(digests) {
                *slot = select_unpredictable(entry.digest == *digest, *slot, entry.next_in_bucket);
            }
        }
        let links = self.slots.gather(&slots).map(|entry| entry.recency);
        self.slots.fetch(&links.map(|links| links.older), |entry| entry.recency.newer);
        self.slots.fetch(&links.map(|links| links.newer), |entry| entry.recency.older);
        slots
    }

    /// Fetch the chains that the next new entries will split.
    pub fn prefetch_growth(&self) {
        let count = self.buckets.len();
        let mut slots = self.buckets.gather(&from_fn(|n| split_by(count + n as u32))).map(|&slot| slot);
        for _ in 0..LINKS_FOLLOWED {
            slots = self.fetch(&slots).map(|entry| entry.next_in_bucket);
        }
    }

    /// The digests of the live entries that will be evicted next. There must be one.
    pub fn next_evictions(&self) -> [Digest; BLOCK] {
        let mut slot = self.oldest_live().unwrap_or(0);
        from_fn(|_| {
            let entry = &self.slots[slot];
            slot = if entry.recency.newer == NONE { slot } else { entry.recency.newer };
            entry.digest
        })
    }

    #[inline(always)]
    fn fetch(&self, slots: &[u32; BLOCK]) -> [&Entry; BLOCK] {
        self.slots.fetch(slots, |entry| u32::from(entry.digest[0]) ^ entry.next_in_bucket)
    }

    /// Add an entry, as the most recently seen. It takes the last slot.
    pub fn insert(&mut self, digest: Digest) -> u32 {
        let slot = self.slots.len();
        if self.buckets.len() <= slot {
            self.split_bucket();
        }
        let entry = Entry { digest, opened: 0, copies: 0, recency: UNLINKED, next_in_bucket: NONE, seen: 0 };
        self.slots.push(entry);
        self.chain(slot);
        self.lists[0].push(&mut self.slots, slot);
        slot
    }

    /// Make an entry the most recent of the live ones, or of the unreported ones. It resets `seen`.
    #[inline(always)]
    pub fn requeue(&mut self, slot: u32, unreported: bool) {
        let seen = std::mem::replace(&mut self.slots[slot].seen, if unreported { UNREPORTED } else { 0 });
        let was_unreported = seen == UNREPORTED;
        self.lists[usize::from(was_unreported)].unlink(&mut self.slots, slot);
        self.lists[usize::from(unreported)].push(&mut self.slots, slot);
    }

    /// Remove an entry. The one in the last slot moves to its place.
    pub fn swap_remove(&mut self, slot: u32) {
        let (last, entry) = (self.slots.len() - 1, &self.slots[slot]);
        let (next, list) = (entry.next_in_bucket, usize::from(entry.is_unreported()));
        *self.link_to(slot) = next;
        self.lists[list].unlink(&mut self.slots, slot);
        if slot != last {
            *self.link_to(last) = slot;
        }
        self.slots.swap_remove(slot);
        if slot != last {
            self.lists[usize::from(self.slots[slot].is_unreported())].moved(&mut self.slots, slot);
        }
        // One bucket to spare saves a full table from splitting and merging it for every new key.
        if last == 0 {
            self.buckets = Paged::default();
        } else if self.buckets.len() > last + 1 {
            let orphans = self.buckets.pop().unwrap_or(NONE);
            self.rechain(orphans);
        }
    }

    /// The link, in a bucket or an entry, that leads to `slot`.
    fn link_to(&mut self, slot: u32) -> &mut u32 {
        let bucket = self.bucket(&self.slots[slot].digest);
        let mut before = self.buckets[bucket];
        if before == slot {
            return &mut self.buckets[bucket];
        }
        while self.slots[before].next_in_bucket != slot {
            before = self.slots[before].next_in_bucket;
        }
        &mut self.slots[before].next_in_bucket
    }

    fn split_bucket(&mut self) {
        let new = self.buckets.len();
        self.buckets.push(NONE);
        if new > 0 {
            let orphans = std::mem::replace(&mut self.buckets[split_by(new)], NONE);
            self.rechain(orphans);
        }
    }

    fn rechain(&mut self, mut slot: u32) {
        while slot != NONE {
            slot = self.chain(slot);
        }
    }

    /// Put an entry first in its bucket. Returns the one that followed it before.
    fn chain(&mut self, slot: u32) -> u32 {
        let bucket = self.bucket(&self.slots[slot].digest);
        let first = std::mem::replace(&mut self.buckets[bucket], slot);
        std::mem::replace(&mut self.slots[slot].next_in_bucket, first)
    }
}
