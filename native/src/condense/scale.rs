//! The usual values of one quantity, such as a route's latency, and whether a new one is far from them.

use super::words::Measure;
use crate::records::memory::allocated;

pub const ENOUGH_VALUES: u32 = 50;
const FEW_VALUES: u32 = 8;
const FAR: f64 = 4.0;
const FAR_FROM_MEDIAN: f64 = 16.0;
const MOST_VALUES: u32 = 1 << 16;
const PATIENT_MINUTES: u32 = 60;
const YOUNG_MINUTES: u32 = 15;
const MOST_LONGEST: usize = 10;
const LONGEST_MINUTES: i64 = 10;

/// A record that is a little late counts in the present minute.
#[inline(always)]
pub fn is_new_minute(minute: i64, present: i64) -> bool {
    !(present - 2..=present).contains(&minute)
}

#[inline(always)]
pub fn bucket_of(value: f64) -> u32 {
    if value > 0.0 { (value.to_bits() >> 50) as u32 } else { 0 }
}

fn top_of(bucket: u32) -> f64 {
    if bucket == 0 { 0.0 } else { f64::from_bits(u64::from(bucket + 1) << 50) }
}

/// The longest durations of the present period.
#[derive(Default)]
pub struct Longest {
    /// In order.
    durations: [f64; MOST_LONGEST],
    period: i64,
}

impl Longest {
    pub fn admits(&mut self, duration: f64, minute: i64) -> bool {
        let period = minute.div_euclid(LONGEST_MINUTES);
        if !(self.period - 1..=self.period).contains(&period) {
            *self = Self { period, ..Self::default() };
        }
        let admits = self.durations[0] < duration;
        if admits {
            self.durations[0] = duration;
            self.durations.sort_unstable_by(f64::total_cmp);
        }
        admits
    }
}

#[derive(Clone, Copy)]
struct Bucket {
    number: u32,
    count: u32,
    /// This minute's high values, which are learned if it proves to be a calm one.
    doubted: u32,
}

#[derive(Default)]
pub struct Scale {
    /// In order.
    buckets: Vec<Bucket>,
    pub total: u32,
    zeros: u32,
    negatives: u32,
    median: f64,
    high: f64,
    last: f64,
    /// Values that were above the one before, as nearly all of a counter's are.
    rises: u32,
    minute: i64,
    lines: u32,
    unusual: u32,
    calm_minutes: u32,
    bad_minutes: u32,
    was_bad: bool,
}

impl Scale {
    #[inline]
    pub fn size_bytes(&self) -> usize {
        allocated(self.buckets.capacity() * size_of::<Bucket>())
    }

    /// It also learns the value.
    pub fn is_unusual(&mut self, value: f64, measure: Measure, minute: i64) -> bool {
        if is_new_minute(minute, self.minute) {
            self.end_minute();
            self.minute = minute;
        }
        self.lines = self.lines.saturating_add(1);
        let last = std::mem::replace(&mut self.last, value);
        let (is_duration, is_unusual) = (measure == Measure::Duration, self.is_high(value, measure));
        let is_unusual = if self.total < ENOUGH_VALUES {
            is_duration && self.total >= FEW_VALUES && value > FAR_FROM_MEDIAN * self.high && self.high > 0.0
        } else if value <= 0.0 {
            let seen = if value < 0.0 { self.negatives } else { self.zeros };
            !is_duration && 1000 * u64::from(seen) <= self.total.into()
        } else if 4 * u64::from(self.rises) > 3 * u64::from(self.total)
            && measure != Measure::Percentage
            && value <= FAR * last
        {
            false
        } else {
            self.unusual = self.unusual.saturating_add(is_unusual.into());
            if is_unusual || (value > self.high && (self.was_bad || self.unusual >= 3)) {
                let bucket = self.bucket(bucket_of(value));
                bucket.doubted = (bucket.doubted + 1).min(MOST_VALUES);
                return is_unusual;
            }
            false
        };
        self.rises += u32::from(value > last);
        self.zeros += u32::from(value == 0.0);
        self.negatives += u32::from(value < 0.0);
        self.bucket(bucket_of(value)).count += 1;
        self.total += 1;
        if self.total <= ENOUGH_VALUES || self.total.is_multiple_of(16) {
            self.update();
        }
        is_unusual
    }

    #[inline]
    fn bucket(&mut self, number: u32) -> &mut Bucket {
        // The upper buckets mostly have no gaps, so counting down from the last one finds it.
        let below_last = self.buckets.last().map_or(0, |last| last.number.wrapping_sub(number) as usize);
        let guess = self.buckets.len().wrapping_sub(below_last).wrapping_sub(1);
        if self.buckets.get(guess).is_some_and(|bucket| bucket.number == number) {
            return &mut self.buckets[guess];
        }
        let at = self.buckets.binary_search_by_key(&number, |bucket| bucket.number).unwrap_or_else(|at| {
            self.buckets.insert(at, Bucket { number, count: 0, doubted: 0 });
            at
        });
        &mut self.buckets[at]
    }

    fn is_high(&self, value: f64, measure: Measure) -> bool {
        let is_near_full = measure == Measure::Percentage && value >= 90.0 && self.high <= 80.0;
        let is_slow = measure == Measure::Duration && self.median > 0.0 && value >= FAR_FROM_MEDIAN * self.median;
        is_near_full || (is_slow && value > self.high) || value > FAR * if self.high > 0.0 { self.high } else { 1.0 }
    }

    fn end_minute(&mut self) {
        self.was_bad = self.lines > 0 && 20 * u64::from(self.unusual) >= self.lines.into();
        if self.was_bad {
            self.bad_minutes = self.bad_minutes.saturating_add(1);
        } else {
            self.calm_minutes = self.calm_minutes.saturating_add(1);
            self.bad_minutes = self.bad_minutes.saturating_sub(1);
        }
        let patience = if self.calm_minutes >= 5 { PATIENT_MINUTES } else { YOUNG_MINUTES };
        let (learns, before) = (!self.was_bad || self.bad_minutes > patience, self.total);
        for bucket in &mut self.buckets {
            let doubted = std::mem::take(&mut bucket.doubted);
            if learns {
                bucket.count += doubted;
                self.total += doubted;
            }
        }
        if self.total > before {
            self.update();
        }
        self.buckets.retain(|bucket| bucket.count > 0);
        (self.lines, self.unusual) = (0, 0);
    }

    fn counted(&self) -> impl DoubleEndedIterator<Item = &Bucket> {
        self.buckets.iter().filter(|bucket| bucket.count > 0)
    }

    fn update(&mut self) {
        if self.total >= MOST_VALUES {
            self.buckets.iter_mut().for_each(|bucket| bucket.count /= 2);
            self.total = self.counted().map(|bucket| bucket.count).sum();
            self.rises /= 2;
            self.zeros /= 2;
            self.negatives /= 2;
        }
        let (mut above, total) = (0, u64::from(self.total));
        for bucket in self.buckets.iter().rev().filter(|bucket| bucket.count > 0) {
            if 50 * above <= total {
                self.high = top_of(bucket.number);
            }
            if 2 * above > total {
                break;
            }
            self.median = top_of(bucket.number);
            above += u64::from(bucket.count);
        }
    }

    pub fn dump(&self, out: &mut Vec<u32>) {
        out.extend([self.zeros, self.negatives, self.counted().count() as u32]);
        out.extend(self.counted().flat_map(|bucket| [bucket.number, bucket.count]));
    }

    pub fn load(zeros: u32, negatives: u32, counts: &[(u32, u32)]) -> Self {
        let mut scale = Self { zeros: zeros.min(1 << 30), negatives: negatives.min(1 << 30), ..Self::default() };
        for &(number, count) in counts {
            scale.bucket(number % 8000).count = count.min(MOST_VALUES);
        }
        scale.total = scale.counted().map(|bucket| bucket.count).sum();
        scale.update();
        scale
    }
}
