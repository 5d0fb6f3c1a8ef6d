//! The table of keys that a `deduplicate` rule has seen.

mod counts;
mod entries;
mod list;
mod paged;

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use self::entries::{BLOCK, Entries, second_of};
use self::list::{Linked, Links, List, NONE, UNLINKED};
use self::paged::Paged;
use crate::records::chunk::{Builder, Chunk, Row};
use crate::records::counts::Changed;
use crate::records::held::Held;
use crate::types::{DIGEST_BYTES, Digest, NO_DIGEST, Origin, RELEASED, Record, Step, TableSpec, short_id};
use crate::values::paths::Editor;
use crate::values::times::{SECOND, rfc3339};
use crate::values::walk::{self, Kind, packed};

const KEPT: u8 = 0;
const DROPPED: u8 = 1;
const OPENED: u8 = 2;
const HELD: u8 = 3;

/// A saved key: its digest, then opened, last time, records since last seen, and copies.
const SAVED_BYTES: usize = DIGEST_BYTES + 4 * 8;

/// What an entry also has in a table with `limit_bytes`. It is saved after the rest of its key.
#[derive(Clone, Copy)]
struct Allowance {
    /// The spec's limit, until the bytes run out. Then it is the number of records that fitted.
    limit: u64,
    used_bytes: u64,
}

/// What an entry also has in a table that holds records.
struct Holding {
    /// When its first copy arrived, and when its latest did.
    created: i64,
    touched: i64,
    age: Links,
    held: Option<Held>,
}

impl Linked for Holding {
    fn links(&mut self) -> &mut Links {
        &mut self.age
    }
}

/// What an entry also has in a table with `summary`. It means something only while the entry holds a record.
struct Wait {
    /// When the held record arrived, and its own time.
    since: i64,
    time_ns: i64,
    /// The copies before the held record, which its summary leaves out.
    reported: u64,
    links: Links,
}

impl Linked for Wait {
    fn links(&mut self) -> &mut Links {
        &mut self.links
    }
}

/// The records that one call returns.
#[derive(Default)]
struct Output {
    chunk: Builder,
    /// The position of the record being admitted.
    position: i64,
    released_bytes: usize,
    /// Created on first use, because most calls edit nothing. A record gets up to three fields.
    editors: Option<([Editor; 3], Arc<Origin>)>,
}

/// Set a path, if there is one, and count a failure.
fn set_field<'a>(
    editor: &'a mut Editor,
    record: Record<'a>,
    path: Option<&[Step]>,
    value: &[u8],
    errors: &mut u64,
) -> Record<'a> {
    let edited = path.map_or(Some(record), |path| editor.edit(record, path, Some(value)));
    *errors += u64::from(edited.is_none());
    edited.unwrap_or(record)
}

/// With `summary`, the table holds each key's first dropped record. With `interval`, it holds the first record.
#[derive(Default)]
pub struct Table {
    spec: TableSpec,
    entries: Entries,
    // Columns beside the entries, slot for slot. Each stays empty unless the spec needs it.
    last_times: Paged<i64>,
    last_positions: Paged<u64>,
    holdings: Paged<Holding>,
    allowances: Paged<Allowance>,
    waits: Paged<Wait>,
    by_age: List,
    /// The entries that hold a summary, longest waiting first.
    by_wait: List,
    /// Each with whether its record is new to the state folder.
    changed: Changed<(u128, bool)>,
    position: u64,
    held_bytes: usize,
    /// Records held now.
    pub held: usize,
    /// Keys evicted so far.
    pub evictions: u64,
    /// Counts and times that could not be written into their record.
    pub errors: u64,
    /// Whether a summary has an `id`.
    pub with_ids: bool,
}

impl Table {
    pub fn new(spec: TableSpec) -> Self {
        Self { spec, ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.entries.slots.len() as usize
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The memory that the table uses. It is zero when the table is empty.
    #[inline]
    pub fn size_bytes(&self) -> usize {
        let columns = self.last_times.size_bytes() + self.last_positions.size_bytes() + self.holdings.size_bytes();
        self.entries.size_bytes() + columns + self.allowances.size_bytes() + self.waits.size_bytes() + self.held_bytes
    }

    /// The size of one key in the result of `dump`.
    pub fn saved_bytes(&self) -> usize {
        SAVED_BYTES + if self.spec.limit_bytes > 0 { size_of::<Allowance>() } else { 0 }
    }

    /// Return the records to send, and each input's verdict. `remote_keys` says when other replicas sent a key.
    pub fn admit(
        &mut self,
        chunk: &Chunk,
        digests: &[Digest],
        now_ns: i64,
        max_bytes: usize,
        remote_keys: &HashMap<Digest, i64>,
    ) -> (Chunk, Vec<u8>) {
        let mut out = Output { chunk: Builder::from_parent(chunk), ..Output::default() };
        let mut verdicts = Vec::with_capacity(chunk.len());
        let max_count =
            Some(self.spec.max_count).filter(|&count| count > 0).unwrap_or(usize::MAX).min(NONE as usize / 2);
        // The size of the table when it last fitted, in entries and held records. Only more of those can overfill it.
        let mut fitted = None;
        let mut before_last_block = (self.len(), self.evictions);
        for (rows, digests) in chunk.rows().chunks(BLOCK).zip(digests.chunks(BLOCK)) {
            let likely_slots = self.prefetch(digests, &mut before_last_block);
            for ((row, digest), likely) in rows.iter().zip(digests).zip(likely_slots) {
                if *digest == NO_DIGEST {
                    out.chunk.keep(row);
                    verdicts.push(KEPT);
                    continue;
                }
                out.position = row.position;
                let time_ns = self.clock(row, now_ns);
                let (slot, dropped) = self.count_copy(digest, likely, row, now_ns, remote_keys, &mut out);
                verdicts.push(self.decide(slot, chunk, row, time_ns, dropped, &mut out));
                if fitted != Some((self.len(), self.held_bytes)) {
                    self.make_room(max_count, max_bytes, &mut out);
                    fitted = Some((self.len(), self.held_bytes));
                }
            }
        }
        (out.chunk.finish(), verdicts)
    }

    /// Return the distinct digests of the records that no live entry's window covers.
    pub fn unknown(&self, chunk: &Chunk, digests: &[Digest], now_ns: i64) -> Vec<Digest> {
        let mut listed = HashSet::default();
        let unknown = chunk.rows().iter().zip(digests).filter(|&(row, digest)| {
            let covered = self.entries.find(digest).is_some_and(|slot| !self.is_over(slot, self.clock(row, now_ns)));
            *digest != NO_DIGEST && !covered && listed.insert(digest)
        });
        unknown.map(|(_, digest)| *digest).collect()
    }

    /// Expire these keys now, so that the next record of each passes. Return the records that they held.
    pub fn forget(&mut self, digests: &[Digest]) -> Chunk {
        let mut out = Output::default();
        for digest in digests {
            if let Some(slot) = self.entries.find(digest).filter(|&slot| !self.entries.slots[slot].is_unreported()) {
                self.expire_entry(slot, &mut out);
            }
        }
        out.chunk.finish()
    }

    /// The earliest arrival time at which `expire` has work.
    pub fn next_due(&self) -> Option<i128> {
        [self.due_by_age(), self.due_by_idle(), self.due_by_wait()].into_iter().flatten().map(|(due, _)| due).min()
    }

    /// Deal with up to `most` entries that are due at `now_ns`. Stop after releasing `max_bytes` of records.
    pub fn expire(&mut self, now_ns: i64, most: usize, max_bytes: usize) -> Chunk {
        let mut out = Output::default();
        let is_due = |&(due, _): &(i128, u32)| due <= now_ns.into();
        for _ in 0..most {
            if out.released_bytes >= max_bytes {
                break;
            } else if let Some((_, slot)) = self.due_by_age().filter(is_due) {
                self.remove_entry(slot, &mut out);
            } else if let Some((_, slot)) = self.due_by_idle().filter(is_due) {
                self.expire_entry(slot, &mut out);
            } else if let Some((_, slot)) = self.due_by_wait().filter(is_due) {
                self.release(slot, &mut out);
            } else {
                break;
            }
        }
        out.chunk.finish()
    }

    pub fn shrink(&mut self, max_bytes: usize) -> Chunk {
        let mut out = Output::default();
        self.make_room(usize::MAX, max_bytes, &mut out);
        out.chunk.finish()
    }

    /// Release up to `most` held records, oldest first. Stop early after releasing `max_bytes` of them.
    pub fn drain(&mut self, most: usize, max_bytes: usize) -> Chunk {
        let mut out = Output::default();
        let mut slot = self.by_age.oldest().unwrap_or(NONE);
        let left = self.held.saturating_sub(most);
        while self.held > left && out.released_bytes < max_bytes {
            let mut next = self.holdings[slot].age.newer;
            if self.holdings[slot].held.is_some() {
                self.remove_entry(slot, &mut out);
                if next == self.holdings.len() {
                    next = slot; // it was in the last slot, and has moved
                }
            }
            slot = next;
        }
        out.chunk.finish()
    }

    /// When the oldest entry arrived, in a table that holds records.
    pub fn oldest(&self) -> Option<i64> {
        self.by_age.oldest().map(|slot| self.holdings[slot].created)
    }

    /// Return the count and the held body of the most repeated keys. In a tie, the older key comes first.
    pub fn top(&self, count: usize) -> Vec<(u64, &Held)> {
        let newer = |&slot: &u32| Some(self.holdings[slot].age.newer).filter(|&newer| newer != NONE);
        let mut best: Vec<(u64, &Held)> = Vec::new();
        let prune = |best: &mut Vec<(u64, &Held)>| {
            best.sort_by_key(|&(copies, _)| Reverse(copies));
            best.truncate(count);
        };
        for slot in std::iter::successors(self.by_age.oldest(), newer) {
            best.extend(self.holdings[slot].held.as_ref().map(|held| (self.entries.slots[slot].copies, held)));
            if best.len() > count.saturating_mul(2).max(256) {
                prune(&mut best);
            }
        }
        prune(&mut best);
        best
    }

    /// Remove up to `most` keys, least recently seen first, and encode them for `load`. Call `drain` first.
    pub fn dump(&mut self, most: usize) -> Vec<u8> {
        let mut saved = Vec::with_capacity(most.min(self.len()) * self.saved_bytes());
        for _ in 0..most {
            let Some(slot) = self.entries.next_to_evict() else { break };
            let entry = &self.entries.slots[slot];
            let last_time = if self.spec.timeout_ns > 0 { self.last_times[slot] } else { entry.opened };
            saved.extend_from_slice(&entry.digest);
            let words = [entry.opened as u64, last_time as u64, self.gap(slot), entry.copies];
            saved.extend_from_slice(words.map(u64::to_le_bytes).as_flattened());
            if let Some(&Allowance { limit, used_bytes }) = self.allowances.get(slot) {
                saved.extend_from_slice([limit, used_bytes].map(u64::to_le_bytes).as_flattened());
            }
            self.remove_entry(slot, &mut Output::default());
        }
        saved
    }

    pub fn load(&mut self, saved: &[u8], now_ns: i64) {
        for key in saved.chunks_exact(self.saved_bytes()) {
            let (digest, words) = (key.as_chunks().0[0], key[DIGEST_BYTES..].as_chunks().0);
            let [opened, last_time, gap, copies] = std::array::from_fn(|index| u64::from_le_bytes(words[index]));
            if self.spec.interval_ns == 0 && self.entries.find(&digest).is_none() {
                let slot = self.insert(digest, now_ns);
                let entry = &mut self.entries.slots[slot];
                (entry.opened, entry.copies) = (opened as i64, copies);
                self.note_seen(slot, last_time as i64, self.position.wrapping_sub(gap), now_ns);
                if let [_, _, _, _, limit, used_bytes] = *words {
                    let [limit, used_bytes] = [limit, used_bytes].map(u64::from_le_bytes);
                    self.allowances[slot] = Allowance { limit, used_bytes };
                }
                self.note_carried(slot);
            }
        }
    }

    /// Prefetch what a block of records will need, assuming that it adds and evicts as much as the last block.
    ///
    /// Returns the slots that its digests are likely to be in.
    fn prefetch(&self, digests: &[Digest], before_last: &mut (usize, u64)) -> [u32; BLOCK] {
        const ALREADY_CACHED: usize = 4096;
        let (len, evictions) = std::mem::replace(before_last, (self.len(), self.evictions));
        let (Ok(digests), ALREADY_CACHED..) = (digests.try_into(), self.len()) else { return [NONE; BLOCK] };
        if self.len() > len + BLOCK / 4 {
            self.entries.prefetch_growth();
        }
        if self.evictions - evictions > BLOCK as u64 / 4 {
            self.prefetch_keys(&self.entries.next_evictions());
        }
        self.prefetch_keys(digests)
    }

    fn prefetch_keys(&self, digests: &[Digest; BLOCK]) -> [u32; BLOCK] {
        let slots = self.entries.prefetch(digests);
        if self.keeps_last_times() {
            self.last_times.fetch(&slots, |&time_ns| time_ns as u32);
        }
        if self.holds() {
            self.holdings.fetch(&slots, |holding| holding.held.is_some().into());
        }
        if self.spec.summary {
            self.waits.fetch(&slots, |wait| wait.time_ns as u32);
        }
        slots
    }

    #[inline]
    fn holds(&self) -> bool {
        self.spec.summary || self.spec.interval_ns > 0
    }

    #[inline]
    fn keeps_last_times(&self) -> bool {
        self.holds() || self.spec.timeout_ns > 0
    }

    #[inline]
    fn clock(&self, row: &Row, now_ns: i64) -> i64 {
        row.time_ns.filter(|_| self.spec.record_clock).unwrap_or(now_ns)
    }

    /// How many records ago the entry was last seen; 0 unless the spec has a distance.
    fn gap(&self, slot: u32) -> u64 {
        self.last_positions.get(slot).map_or(0, |&last| self.position.wrapping_sub(last))
    }

    /// How many of the first `copies` of an entry were past its limit.
    #[inline]
    fn over_limit(&self, slot: u32, copies: u64) -> u64 {
        copies.saturating_sub(if self.spec.limit_bytes > 0 { self.allowances[slot].limit } else { self.spec.limit })
    }

    /// How many of the first `copies` of an entry were dropped.
    fn dropped(&self, slot: u32, copies: u64) -> u64 {
        let over = self.over_limit(slot, copies);
        over - over.checked_div(self.spec.every).unwrap_or(0)
    }

    /// How many copies an entry has dropped since one passed.
    #[inline]
    fn dropped_lately(&self, slot: u32) -> u64 {
        let over = self.over_limit(slot, self.entries.slots[slot].copies);
        over.checked_rem(self.spec.every).unwrap_or(over)
    }

    /// Count a record's bytes. If they do not fit, the entry has reached its limit. Its first record always fits.
    fn spend(&mut self, slot: u32, bytes: usize) {
        let (copies, allowance) = (self.entries.slots[slot].copies, &mut self.allowances[slot]);
        if copies <= allowance.limit {
            allowance.used_bytes = allowance.used_bytes.saturating_add(bytes as u64);
            if copies > 1 && allowance.used_bytes > self.spec.limit_bytes {
                allowance.limit = copies - 1;
            }
        }
    }

    fn interval_of(&self, time_ns: i64) -> i128 {
        i128::from(time_ns).div_euclid(self.spec.interval_ns.into())
    }

    /// Whether a copy at this time starts a new entry.
    #[inline]
    fn is_over(&self, slot: u32, time_ns: i64) -> bool {
        let (spec, entry) = (&self.spec, &self.entries.slots[slot]);
        entry.is_unreported()
            || (spec.window_ns > 0 && time_ns.abs_diff(entry.opened) > spec.window_ns)
            || (spec.timeout_ns > 0 && time_ns.abs_diff(self.last_times[slot]) > spec.timeout_ns)
            || (spec.interval_ns > 0 && self.interval_of(time_ns) != self.interval_of(entry.opened))
    }

    /// Whether the entry holds a summary that is too old to count a copy of this time.
    #[inline]
    fn is_behind(&self, slot: u32, time_ns: i64) -> bool {
        self.spec.summary
            && self.spec.max_delay_ns > 0
            && i128::from(time_ns) - i128::from(self.waits[slot].time_ns) > self.spec.max_delay_ns.into()
            && self.holdings[slot].held.is_some()
    }

    /// Count a copy. Return its entry's slot and, if the key's old entry expired, how many copies that dropped.
    #[inline]
    fn count_copy(
        &mut self,
        digest: &Digest,
        likely: u32,
        row: &Row,
        now_ns: i64,
        remote_keys: &HashMap<Digest, i64>,
        out: &mut Output,
    ) -> (u32, u64) {
        let time_ns = self.clock(row, now_ns);
        self.position += 1;
        if self.spec.distance > 0 {
            while let Some(slot) = self.entries.oldest_live().filter(|&slot| self.gap(slot) > self.spec.distance) {
                self.expire_entry(slot, out);
            }
        }
        let is_there = self.entries.slots.get(likely).is_some_and(|entry| entry.digest == *digest);
        let (slot, dropped, is_new) = match if is_there { Some(likely) } else { self.entries.find(digest) } {
            None => (self.insert(*digest, now_ns), 0, true),
            Some(slot) => {
                let is_over = self.is_over(slot, time_ns);
                self.entries.requeue(slot, false);
                if self.is_behind(slot, row.time_ns.unwrap_or(now_ns)) {
                    self.release(slot, out);
                }
                (slot, if is_over { self.reopen(slot, now_ns, out) } else { 0 }, is_over)
            }
        };
        let entry = &mut self.entries.slots[slot];
        if is_new {
            (entry.opened, entry.copies) = match remote_keys.get(digest) {
                Some(&other) if time_ns.abs_diff(other) <= self.spec.window_ns => {
                    (other, self.spec.limit.saturating_add(if self.spec.summary { 0 } else { dropped }))
                }
                _ => (time_ns, 0),
            };
        }
        entry.copies = entry.copies.saturating_add(1);
        // While times rise, `last_times` has the latest. Only a step back needs the held record, which is rarely cached.
        if self.spec.summary
            && self.spec.every == 0
            && time_ns < self.last_times[slot]
            && let Some(held) = &mut self.holdings[slot].held
        {
            held.cover(time_ns, self.last_times[slot]);
        }
        self.note_seen(slot, time_ns, self.position, now_ns);
        (slot, dropped)
    }

    #[inline]
    fn note_seen(&mut self, slot: u32, time_ns: i64, position: u64, now_ns: i64) {
        self.entries.slots[slot].seen = second_of(now_ns);
        if self.holds() {
            self.holdings[slot].touched = now_ns;
        }
        if self.keeps_last_times() {
            self.last_times[slot] = time_ns;
        }
        if self.spec.distance > 0 {
            self.last_positions[slot] = position;
        }
    }

    #[inline]
    fn decide(&mut self, slot: u32, chunk: &Chunk, row: &Row, time_ns: i64, dropped: u64, out: &mut Output) -> u8 {
        if self.spec.limit_bytes > 0 {
            self.spend(slot, row.size());
        }
        let (copies, every) = (self.entries.slots[slot].copies, self.spec.every);
        let over = self.over_limit(slot, copies);
        if self.spec.interval_ns == 0 && (over == 0 || over.checked_rem(every) == Some(0)) {
            let dropped = if over == 0 { dropped } else { every - 1 };
            if dropped > 0 && self.carries_counts() {
                self.note_changed(slot, false);
            }
            match self.spec.count_path.as_deref() {
                None => out.chunk.keep(row),
                path => {
                    let ([editor, ..], _) = out.editors.get_or_insert_default();
                    let count = packed(walk::put_int, dropped.into());
                    out.chunk.push(set_field(editor, chunk.record(row), path, &count, &mut self.errors));
                }
            }
            return if copies == 1 { OPENED } else { KEPT };
        }
        if self.holds() || self.carries_counts() {
            let is_new = if self.spec.summary { self.holdings[slot].held.is_none() } else { copies == 2 };
            self.note_changed(slot, is_new);
        }
        if self.holds() && self.holdings[slot].held.is_none() {
            let held = self.holdings[slot].held.insert(Held::new(&chunk.record(row), time_ns));
            self.held += 1;
            self.held_bytes += held.size_bytes();
            if self.spec.summary {
                let (since, time_ns) = (self.holdings[slot].touched, row.time_ns.unwrap_or(time_ns));
                self.waits[slot] = Wait { since, time_ns, reported: copies - 1, links: UNLINKED };
                self.by_wait.push(&mut self.waits, slot);
            }
        }
        if every > 0
            && self.spec.summary
            && let Some(held) = &mut self.holdings[slot].held
        {
            held.cover(time_ns, time_ns); // `last_times` also has the times of the copies that pass
        }
        if copies == 1 { HELD } else { DROPPED }
    }

    /// When the oldest entry is due, and its slot.
    fn due_by_age(&self) -> Option<(i128, u32)> {
        let (spec, slot) = (&self.spec, self.by_age.oldest()?);
        let created = self.holdings[slot].created;
        if spec.interval_ns > 0 {
            return Some(((self.interval_of(created) + 1) * i128::from(spec.interval_ns), slot));
        }
        (spec.window_ns > 0).then(|| (i128::from(created) + i128::from(spec.window_ns) + 1, slot))
    }

    /// When the least recently seen live entry is due, and its slot.
    fn due_by_idle(&self) -> Option<(i128, u32)> {
        let (spec, slot) = (&self.spec, self.entries.oldest_live()?);
        if self.holds() {
            let touched = self.holdings[slot].touched;
            return (spec.timeout_ns > 0).then(|| (i128::from(touched) + i128::from(spec.timeout_ns) + 1, slot));
        }
        let next_second = (i128::from(self.entries.slots[slot].seen) + 1) * i128::from(SECOND);
        (spec.retain_ns > 0).then(|| (next_second + i128::from(spec.retain_ns), slot))
    }

    /// When the summary that has waited longest is due, and its slot.
    fn due_by_wait(&self) -> Option<(i128, u32)> {
        let (delay_ns, slot) = (self.spec.max_delay_ns, self.by_wait.oldest()?);
        (delay_ns > 0).then(|| (i128::from(self.waits[slot].since) + i128::from(delay_ns) + 1, slot))
    }

    fn insert(&mut self, digest: Digest, now_ns: i64) -> u32 {
        let slot = self.entries.insert(digest);
        if self.keeps_last_times() {
            self.last_times.push(0);
        }
        if self.spec.distance > 0 {
            self.last_positions.push(0);
        }
        if self.spec.limit_bytes > 0 {
            self.allowances.push(Allowance { limit: self.spec.limit, used_bytes: 0 });
        }
        if self.spec.summary {
            self.waits.push(Wait { since: 0, time_ns: 0, reported: 0, links: UNLINKED });
        }
        if self.holds() {
            self.holdings.push(Holding { created: now_ns, touched: now_ns, age: UNLINKED, held: None });
            self.by_age.push(&mut self.holdings, slot);
        }
        slot
    }

    /// End an entry, leaving its slot to the next one of its key. Returns how many copies it dropped since one passed.
    fn reopen(&mut self, slot: u32, now_ns: i64, out: &mut Output) -> u64 {
        if self.holds() {
            self.release(slot, out);
            self.holdings[slot].created = now_ns;
            self.by_age.unlink(&mut self.holdings, slot);
            self.by_age.push(&mut self.holdings, slot);
        }
        let dropped = self.dropped_lately(slot);
        if self.spec.limit_bytes > 0 {
            self.allowances[slot] = Allowance { limit: self.spec.limit, used_bytes: 0 };
        }
        dropped
    }

    /// Remove an expired entry, or keep it as unreported if the key's next record must carry its count.
    fn expire_entry(&mut self, slot: u32, out: &mut Output) {
        if self.spec.count_path.is_some() && !self.holds() && self.dropped_lately(slot) > 0 {
            self.entries.requeue(slot, true);
        } else {
            self.remove_entry(slot, out);
        }
    }

    fn make_room(&mut self, max_count: usize, max_bytes: usize, out: &mut Output) {
        while self.len() > max_count || self.size_bytes() > max_bytes {
            let Some(slot) = self.entries.next_to_evict() else { break };
            self.evictions += 1;
            self.remove_entry(slot, out);
        }
    }

    fn remove_entry(&mut self, slot: u32, out: &mut Output) {
        self.note_carried(slot);
        if self.holds() {
            self.release(slot, out);
            self.by_age.unlink(&mut self.holdings, slot);
            self.holdings.swap_remove(slot);
            self.waits.swap_remove(slot);
            if slot < self.holdings.len() {
                self.by_age.moved(&mut self.holdings, slot);
                if self.spec.summary && self.holdings[slot].held.is_some() {
                    self.by_wait.moved(&mut self.waits, slot);
                }
            }
        }
        self.entries.swap_remove(slot);
        self.last_times.swap_remove(slot);
        self.last_positions.swap_remove(slot);
        self.allowances.swap_remove(slot);
    }

    /// Release an entry's record, if it holds one, with the counts written into it.
    fn release(&mut self, slot: u32, out: &mut Output) {
        let Some(held) = self.holdings[slot].held.take() else { return };
        self.note_changed(slot, false);
        if self.spec.summary {
            self.by_wait.unlink(&mut self.waits, slot);
        }
        self.held -= 1;
        self.held_bytes -= held.size_bytes();
        self.errors += self.write_with_counts(&held, slot, self.entries.slots[slot].copies, out);
    }

    /// The first and the last time to report with a held record.
    fn span_of(&self, held: &Held, slot: u32) -> [i64; 2] {
        let ([first_ns, latest_ns], last_ns) = (held.span_ns(), self.last_times[slot]);
        match (self.spec.summary, self.spec.every) {
            (false, _) => [first_ns, last_ns],
            (true, 0) => [first_ns, last_ns.max(latest_ns)],
            (true, _) => [first_ns, latest_ns],
        }
    }

    /// How many of the first `copies` of an entry its summary counts.
    fn summarized(&self, slot: u32, copies: u64) -> u64 {
        self.dropped(slot, copies) - self.dropped(slot, self.waits[slot].reported)
    }

    /// Returns how many of the counts and times could not be written.
    fn write_with_counts(&self, held: &Held, slot: u32, copies: u64, out: &mut Output) -> u64 {
        let (spec, mut errors) = (&self.spec, 0);
        let [first, last] = self.span_of(held, slot).map(|time_ns| rfc3339(time_ns, spec.summary));
        let (editors, origin) = out.editors.get_or_insert_default();
        let mut record = held.record(origin, out.position);
        out.released_bytes += record.body.len() + record.source.len();
        if spec.summary {
            let id = self.with_ids.then(|| short_id(&self.entries.slots[slot].digest));
            let summary = summary(self.summarized(slot, copies).into(), &first, &last, id);
            record = set_field(&mut editors[0], record, Some(&[Step::Key(b"dedup".into())]), &summary, &mut errors);
        } else {
            let paths = [&spec.count_path, &spec.first_path, &spec.last_path];
            let values =
                [packed(walk::put_int, copies.into()), packed(walk::put_text, &first), packed(walk::put_text, &last)];
            for ((editor, path), value) in editors.iter_mut().zip(paths).zip(values) {
                record = set_field(editor, record, path.as_deref(), &value, &mut errors);
            }
        }
        out.chunk.push(Record { flags: record.flags | RELEASED, ..record });
        errors
    }
}

fn summary(count: i128, first: &[u8], last: &[u8], id: Option<u64>) -> Vec<u8> {
    let mut map = Vec::with_capacity(96);
    walk::put_header(&mut map, Kind::Map, 3 + usize::from(id.is_some()));
    walk::put_text(&mut map, b"count");
    walk::put_int(&mut map, count);
    for text in [b"first", first, b"last", last] {
        walk::put_text(&mut map, text);
    }
    if let Some(id) = id {
        walk::put_text(&mut map, b"id");
        walk::put_text(&mut map, format!("{id:012x}").as_bytes());
    }
    map
}
