//! Times, as records spell them.

use std::ops::RangeInclusive;

use crate::values::walk::{self, Kind, Number, big_endian};

pub const SECOND: i64 = 1_000_000_000;
const DAY_SECONDS: i64 = 86_400;
/// The years 1 to 9999, which RFC 3339 can write.
const SECONDS: RangeInclusive<i64> = -62_135_596_800..=253_402_300_799;

/// A time past what 64 bits hold counts as no time.
pub fn fitting(time_ns: i128) -> Option<i64> {
    i64::try_from(time_ns).ok().filter(|&time_ns| time_ns != i64::MIN)
}

pub fn from_parts(seconds: i64, nanos: i64) -> Option<i64> {
    fitting(i128::from(seconds) * i128::from(SECOND) + i128::from(nanos))
}

fn scaled(amount: Number, unit_ns: i64) -> Option<i64> {
    let (whole, part_ns) = match amount {
        Number::Int(whole) => (whole, 0),
        Number::Float(amount) if amount.abs() < 1e19 => {
            (amount.floor() as i128, ((amount - amount.floor()) * unit_ns as f64 + 0.5) as i128)
        }
        Number::Float(_) => return None,
    };
    fitting(whole * i128::from(unit_ns) + part_ns)
}

/// Seconds, milliseconds, microseconds or nanoseconds: whichever gives a date before the year 5000.
fn unit_ns(amount: Number) -> i64 {
    let size = match amount {
        Number::Int(whole) => whole.unsigned_abs(),
        Number::Float(amount) => amount.abs() as u128,
    };
    (0..3).find(|&n| size < 10_u128.pow(11 + 3 * n)).map_or(1, |n| SECOND / 1000_i64.pow(n))
}

/// The seconds and nanoseconds in the payload of Fluent's EventTime or of msgpack's timestamp.
#[inline]
pub fn ext_time(payload: &[u8]) -> Option<(i64, i64)> {
    let (&ext_type, raw) = payload.split_first()?;
    let (seconds, nanos) = match (ext_type, raw.len()) {
        (0, 8) => (big_endian(&raw[..4]), big_endian(&raw[4..])),
        (255, 4) => (big_endian(raw), 0),
        (255, 8) => (big_endian(raw) % (1 << 34), big_endian(raw) >> 34),
        (255, 12) => (big_endian(&raw[4..]), big_endian(&raw[..4])),
        _ => return None,
    };
    Some((seconds as i64, nanos as i64))
}

/// A timestamp's seconds and nanoseconds. It reaches further than nanoseconds in 64 bits, to such values as Go's zero time.
pub fn moment(value: &[u8]) -> Option<(i64, i64)> {
    let (seconds, nanos) = ext_time(walk::payload(value, Kind::Ext)?)?;
    Some((seconds.checked_add(nanos / SECOND).filter(|seconds| SECONDS.contains(seconds))?, nanos % SECOND))
}

/// The time of an entry, where a number is always seconds.
pub fn entry_time(value: &[u8]) -> Option<i64> {
    match walk::payload(value, Kind::Ext) {
        Some(payload) => ext_time(payload).and_then(|(seconds, nanos)| from_parts(seconds, nanos)),
        None => scaled(walk::number(value)?, SECOND),
    }
}

/// The time in a field: a number since 1970, or text that starts with an ISO date, in UTC unless it says not.
pub fn field_time(value: &[u8]) -> Option<i64> {
    if let Some(text) = walk::text(value) {
        return Text(text).date().or_else(|| Text(text).decimal());
    }
    walk::number(value).map_or_else(|| entry_time(value), |amount| scaled(amount, unit_ns(amount)))
}

/// What is left of a text that is being read.
#[derive(Clone, Copy)]
struct Text<'a>(&'a [u8]);

impl<'a> Text<'a> {
    fn one_of(&mut self, choices: &[u8]) -> Option<u8> {
        let (first, rest) = self.0.split_first().filter(|(first, _)| choices.contains(first))?;
        self.0 = rest;
        Some(*first)
    }

    fn digits(&mut self) -> &'a [u8] {
        let (digits, rest) = self.0.split_at(self.0.iter().take_while(|byte| byte.is_ascii_digit()).count());
        self.0 = rest;
        digits
    }

    fn number(&mut self, width: usize) -> Option<i64> {
        let (digits, rest) = self.0.split_at_checked(width)?;
        self.0 = rest;
        digits.iter().all(u8::is_ascii_digit).then(|| value_of(digits) as i64)
    }

    fn two_digits_after(&mut self, separators: &[u8]) -> Option<i64> {
        self.one_of(separators)?;
        self.number(2)
    }

    /// The nanoseconds of a fraction, if one is next.
    fn fraction(&mut self, points: &[u8]) -> i64 {
        let mut ahead = *self;
        let digits = ahead.one_of(points).map(|_| ahead.digits()).unwrap_or_default();
        if !digits.is_empty() {
            *self = ahead;
        }
        let digits = &digits[..digits.len().min(9)];
        value_of(digits) as i64 * 10_i64.pow(9 - digits.len() as u32)
    }

    fn decimal(mut self) -> Option<i64> {
        let (whole, nanos) = (self.digits(), self.fraction(b"."));
        if !(1..=19).contains(&whole.len()) || !self.0.is_empty() {
            return None;
        }
        let whole = i128::from(value_of(whole));
        let unit_ns = unit_ns(Number::Int(whole));
        fitting(whole * i128::from(unit_ns) + i128::from(nanos * unit_ns / SECOND))
    }

    fn date(mut self) -> Option<i64> {
        self.one_of(b"[");
        let (year, month, day) = (self.number(4)?, self.two_digits_after(b"-/")?, self.two_digits_after(b"-/")?);
        let hour = self.two_digits_after(b"Tt ")?;
        let (minute, second) = (self.two_digits_after(b":")?, self.two_digits_after(b":")?);
        let days = days_from_date(year, month, day);
        if date_from_days(days) != (year, month, day) || hour > 23 || minute > 59 || second > 59 {
            return None;
        }
        let nanos = self.fraction(b".,");
        from_parts(days * DAY_SECONDS + hour * 3600 + minute * 60 + second - self.offset().unwrap_or(0), nanos)
    }

    /// The seconds of `+01`, `+0130` or `+01:30`.
    fn offset(mut self) -> Option<i64> {
        self.one_of(b" ");
        let sign = if self.one_of(b"+-")? == b'-' { -1 } else { 1 };
        let hours = self.number(2)?;
        let colon = self.one_of(b":").is_some();
        let minutes = match self.digits() {
            digits @ [_, _] => value_of(digits) as i64,
            digits if colon || digits.is_empty() => 0,
            _ => return None,
        };
        Some(sign * (hours * 3600 + minutes * 60))
    }
}

fn value_of(digits: &[u8]) -> u64 {
    digits.iter().fold(0, |sum, digit| sum * 10 + u64::from(digit - b'0'))
}

// The two conversions count in eras of 400 years that start on 1 March, so that a leap day ends its year.
const ERA_DAYS: i64 = 146_097;
const EPOCH_DAYS: i64 = 719_468;

fn days_from_date(year: i64, month: i64, day: i64) -> i64 {
    let year = year - i64::from(month <= 2);
    let (era, year) = (year.div_euclid(400), year.rem_euclid(400));
    era * ERA_DAYS + year * 365 + year / 4 - year / 100 + (153 * ((month + 9) % 12) + 2) / 5 + day - 1 - EPOCH_DAYS
}

pub fn date_from_days(days: i64) -> (i64, i64, i64) {
    let (era, day) = ((days + EPOCH_DAYS).div_euclid(ERA_DAYS), (days + EPOCH_DAYS).rem_euclid(ERA_DAYS));
    let year = (day - day / 1460 + day / 36_524 - day / (ERA_DAYS - 1)) / 365;
    let day = day - (year * 365 + year / 4 - year / 100);
    let month = (5 * day + 2) / 153;
    (era * 400 + year + i64::from(month >= 10), (month + 2) % 12 + 1, day - (153 * month + 2) / 5 + 1)
}

pub fn time_text((seconds, nanos): (i64, i64)) -> [u8; 30] {
    let ((year, month, day), clock) =
        (date_from_days(seconds.div_euclid(DAY_SECONDS)), seconds.rem_euclid(DAY_SECONDS));
    let mut text = *b"0000-00-00T00:00:00.000000000Z";
    let parts = [year, month, day, clock / 3600, clock / 60 % 60, clock % 60, nanos];
    for (mut at, mut part) in [4, 7, 10, 13, 16, 19, 29].into_iter().zip(parts) {
        while part > 0 {
            at -= 1;
            text[at] += (part % 10) as u8;
            part /= 10;
        }
    }
    text
}

pub fn rfc3339(time_ns: i64, with_milliseconds: bool) -> Vec<u8> {
    let text = time_text((time_ns.div_euclid(SECOND), time_ns.rem_euclid(SECOND)));
    [&text[..if with_milliseconds { 23 } else { 19 }], b"Z"].concat()
}
