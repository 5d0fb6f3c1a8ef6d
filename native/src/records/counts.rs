//! The index of a rule's open counts. `COUNT` in `sidecar/kernel/types.py` describes it.

use crate::types::Digest;

pub fn put_count(index: &mut Vec<u8>, key: &Digest, count: u64, [first_ns, last_ns]: [i64; 2], records: usize) {
    index.extend_from_slice(key);
    index.extend_from_slice([count.to_le_bytes(), first_ns.to_le_bytes(), last_ns.to_le_bytes()].as_flattened());
    index.extend_from_slice(&(records as u32).to_le_bytes());
}

/// The keys of the counts that have changed. It notes none until it is first asked for them.
#[derive(Default)]
pub struct Changed<K>(Option<Vec<K>>);

impl<K: Ord> Changed<K> {
    #[inline]
    pub fn note(&mut self, key: K) {
        if let Some(keys) = &mut self.0 {
            keys.push(key);
        }
    }

    /// In order, and each once.
    pub fn take(&mut self) -> Vec<K> {
        let mut keys = self.0.replace(Vec::new()).unwrap_or_default();
        keys.sort_unstable();
        keys.dedup();
        keys
    }
}
