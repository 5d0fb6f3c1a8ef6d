//! Measures the memory of what rules keep, and gives it back.

use foldhash::HashMap;

/// What the allocator takes for a block: a word of its own, and rounding.
pub fn allocated(bytes: usize) -> usize {
    if bytes == 0 { 0 } else { (bytes + 8).next_multiple_of(16).max(32) }
}

/// The memory of a hash table's own slots.
#[inline(always)]
pub fn table_bytes<V>(table: &HashMap<u64, V>) -> usize {
    table.capacity() * (size_of::<(u64, V)>() + 1) * 8 / 7
}

pub fn shrink_if_sparse<V>(table: &mut HashMap<u64, V>) {
    if table.len() * 4 <= table.capacity() {
        table.shrink_to_fit();
    }
}
