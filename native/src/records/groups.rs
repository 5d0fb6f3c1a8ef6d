//! Links the records of a chunk that have equal digests, so that a rule can skip some and take others together.

use foldhash::{HashMap, HashMapExt};

use crate::types::Digest;

pub struct Groups {
    /// For each record, the index of the next one in its group, or the number of records if it is the last.
    pub following: Vec<usize>,
    pub firsts: Vec<u8>,
    times: Vec<i64>,
    sizes: Option<Vec<Option<usize>>>,
}

/// The limits on the times in a run. Zero turns a limit off.
pub struct Timing {
    pub opened_ns: i64,
    pub window_ns: u128,
    pub last_ns: i64,
    pub timeout_ns: u128,
}

fn is_within(limit_ns: u128, left_ns: i64, right_ns: i64) -> bool {
    limit_ns == 0 || u128::from(left_ns.abs_diff(right_ns)) <= limit_ns
}

impl Groups {
    /// `times` and `sizes` must have an item for each digest.
    pub fn new(digests: &[Digest], times: Vec<i64>, sizes: Option<Vec<Option<usize>>>) -> Self {
        let count = digests.len();
        let (mut following, mut firsts) = (vec![count; count], vec![0; count]);
        let mut latest = HashMap::with_capacity(count.min(64));
        for (index, digest) in digests.iter().enumerate() {
            match latest.insert(u128::from_le_bytes(*digest), index) {
                Some(previous) => following[previous] = index,
                None => firsts[index] = 1,
            }
        }
        Self { following, firsts, times, sizes }
    }

    /// The mask of records for which the next one in their group is in `mask`, and at most `within` places later.
    pub fn ahead(&self, mask: &[u8], within: usize) -> Vec<u8> {
        let is_wanted = |(index, &next): (usize, &usize)| next - index <= within && mask.get(next) > Some(&0);
        self.following.iter().enumerate().map(is_wanted).map(u8::from).collect()
    }

    /// The indexes of `start` and of the next records in its group, up to the first that would break a limit.
    pub fn run(&self, start: usize, stop: usize, most: usize, mut max_bytes: usize, mut timing: Timing) -> Vec<usize> {
        let (mut indexes, mut index) = (Vec::new(), start);
        while index < stop.min(self.following.len()) && indexes.len() < most {
            let (size, time_ns) = (self.sizes.as_ref().map_or(Some(0), |sizes| sizes[index]), self.times[index]);
            let Some(left) = size.and_then(|size| max_bytes.checked_sub(size)) else { break };
            if !is_within(timing.window_ns, timing.opened_ns, time_ns)
                || !is_within(timing.timeout_ns, timing.last_ns, time_ns)
            {
                break;
            }
            indexes.push(index);
            (max_bytes, timing.last_ns, index) = (left, time_ns, self.following[index]);
        }
        indexes
    }
}
