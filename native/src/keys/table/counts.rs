//! The counts that a table has not yet reported, for the state folder.

use super::{Output, Table};
use crate::records::chunk::Chunk;
use crate::records::counts::put_count;
use crate::types::Digest;

impl Table {
    pub fn open_counts(&self, part: usize, parts: usize) -> (Chunk, Vec<u8>) {
        let digests = (0..self.entries.slots.len()).map(|slot| (slot, self.entries.slots[slot].digest));
        let mut wanted: Vec<_> = digests
            .filter(|&(slot, digest)| usize::from(digest[0]) % parts.max(1) == part && self.open_count(slot) > 0)
            .map(|(_, digest)| (digest, true))
            .collect();
        wanted.sort_unstable();
        self.counts_of(wanted.into_iter())
    }

    pub fn changed_counts(&mut self, is_whole: bool) -> (Chunk, Vec<u8>) {
        let changed = self.changed.take();
        let latest = changed.chunk_by(|a, b| a.0 == b.0).map(|notes| notes[notes.len() - 1]);
        self.counts_of(latest.map(|(digest, is_new)| (digest.to_be_bytes(), is_whole || is_new)))
    }

    /// The key's next record passes, and carries this count.
    pub fn load_count(&mut self, digest: Digest, count: u64, now_ns: i64) {
        if self.carries_counts() && self.entries.find(&digest).is_none() {
            let slot = self.insert(digest, now_ns);
            let entry = &mut self.entries.slots[slot];
            (entry.opened, entry.copies) = (now_ns, self.spec.limit.saturating_add(count));
            self.note_seen(slot, now_ns, self.position, now_ns);
            self.entries.requeue(slot, true);
            self.note_changed(slot, false);
        }
    }

    /// Whether a key's count waits for its next record that passes.
    #[inline]
    pub(super) fn carries_counts(&self) -> bool {
        self.spec.count_path.is_some() && !self.holds()
    }

    #[inline]
    pub(super) fn note_changed(&mut self, slot: u32, is_new: bool) {
        self.changed.note((u128::from_be_bytes(self.entries.slots[slot].digest), is_new));
    }

    #[inline]
    pub(super) fn note_carried(&mut self, slot: u32) {
        if self.carries_counts() && self.dropped_lately(slot) > 0 {
            self.note_changed(slot, false);
        }
    }

    fn open_count(&self, slot: u32) -> u64 {
        let copies = self.entries.slots[slot].copies;
        match self.holdings.get(slot).and_then(|holding| holding.held.as_ref()) {
            Some(_) if self.spec.summary => self.summarized(slot, copies),
            Some(_) => copies - 1,
            None if self.carries_counts() => self.dropped_lately(slot),
            None => 0,
        }
    }

    fn counts_of(&self, keys: impl Iterator<Item = (Digest, bool)>) -> (Chunk, Vec<u8>) {
        let (mut out, mut index) = (Output::default(), Vec::new());
        for (digest, is_whole) in keys {
            let slot = self.entries.find(&digest);
            let (count, before) = (slot.map_or(0, |slot| self.open_count(slot)), out.chunk.count());
            let mut span_ns = [0; 2];
            if let Some(slot) = slot.filter(|_| count > 0 && self.holds())
                && let Some(held) = &self.holdings[slot].held
            {
                span_ns = self.span_of(held, slot);
                if is_whole {
                    let copies = self.entries.slots[slot].copies - u64::from(!self.spec.summary);
                    self.write_with_counts(held, slot, copies, &mut out);
                }
            }
            put_count(&mut index, &digest, count, span_ns, out.chunk.count() - before);
        }
        (out.chunk.finish(), index)
    }
}
