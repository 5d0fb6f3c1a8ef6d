//! What a condenser would release now, for the state folder.

use super::Condenser;
use super::windows::{Output, Reason};
use crate::records::counts::put_count;
use crate::types::Digest;

const SOURCE: u64 = 1;
const WINDOW: u64 = 2;

fn key_of(kind: u64, key: u64) -> Digest {
    (u128::from(kind) << 64 | u128::from(key)).to_be_bytes()
}

impl Condenser {
    pub fn open_counts(&mut self, part: u64, parts: u64) -> (Output, Vec<u8>) {
        fn sorted<'a>(keys: impl Iterator<Item = &'a u64>, part: u64, parts: u64) -> Vec<u64> {
            let mut keys: Vec<_> = keys.copied().filter(|key| key % parts.max(1) == part).collect();
            keys.sort_unstable();
            keys
        }
        let holding = self.sources.iter().filter(|(_, source)| source.is_holding()).map(|(key, _)| key);
        let counting = self.windows.by_key.iter().filter(|(_, window)| window.repeats.count > 0).map(|(key, _)| key);
        let (sources, windows) = (sorted(holding, part, parts), sorted(counting, part, parts));
        self.counts_of(&sources, &windows, true)
    }

    pub fn changed_counts(&mut self, is_whole: bool) -> (Output, Vec<u8>) {
        let (sources, windows) = (self.changed_sources.take(), self.windows.take_changed());
        self.counts_of(&sources, &windows, is_whole)
    }

    fn counts_of(&mut self, sources: &[u64], windows: &[u64], is_whole: bool) -> (Output, Vec<u8>) {
        let (mut out, mut index) = (Output::default(), Vec::new());
        for &key in sources.iter().filter(|_| self.spec.summary) {
            let before = out.chunk.count();
            for event in self.sources.get(&key).iter().flat_map(|source| source.events()) {
                out.release(&event.held, 0, Reason::Summary, None);
            }
            let records = out.chunk.count() - before;
            put_count(&mut index, &key_of(SOURCE, key), records as u64, [0; 2], records);
        }
        for &key in windows {
            let before = out.chunk.count();
            let (count, span_ns) = self.windows.store(key, is_whole, &mut out);
            put_count(&mut index, &key_of(WINDOW, key), count, span_ns, out.chunk.count() - before);
        }
        (out, index)
    }
}
