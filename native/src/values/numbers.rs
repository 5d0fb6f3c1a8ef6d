//! Compares numbers, and strings that hold a number.

use std::cmp::Ordering;

use crate::types::BIG_INTEGER;
use crate::values::walk::{self, Kind, Number};

/// Whole numbers of up to this many digits compare exactly, and longer ones as floats.
const EXACT_DIGITS: usize = 30;

fn parse(text: &[u8]) -> Option<Number> {
    let unsigned = text.strip_prefix(b"-").or_else(|| text.strip_prefix(b"+")).unwrap_or(text);
    // Rust would also read `inf` and `nan`.
    unsigned.first().filter(|first| first.is_ascii_digit() || **first == b'.')?;
    let text = str::from_utf8(text).ok()?;
    let whole = if unsigned.len() <= EXACT_DIGITS { text.parse().ok() } else { None };
    whole.map(Number::Int).or_else(|| text.parse().ok().map(Number::Float))
}

fn trimmed(text: &[u8]) -> Option<&[u8]> {
    let is_content = |byte: &u8| !matches!(byte, b' ' | b'\t' | b'\r' | b'\n');
    text.get(text.iter().position(is_content)?..=text.iter().rposition(is_content)?)
}

#[inline]
pub fn amount(value: &[u8]) -> Option<Number> {
    let head = walk::head(value, 0).ok()?;
    let payload = &value[head.start..head.next()];
    match head.kind {
        Kind::Str | Kind::Bin => parse(trimmed(payload)?),
        Kind::Ext => parse(payload.strip_prefix(&[BIG_INTEGER])?),
        _ => walk::number(value),
    }
}

/// Rounding keeps the order, so only a tie needs the exact values.
fn mixed(whole: i128, real: f64) -> Option<Ordering> {
    Some((whole as f64).partial_cmp(&real)?.then_with(|| whole.cmp(&(real as i128))))
}

/// `UNORDERED`, `BELOW`, `EQUAL` or `ABOVE`, as in `sidecar/kernel/types.py`.
#[inline]
pub fn order(left: Option<Number>, right: Option<Number>) -> u8 {
    let ordering = left.zip(right).and_then(|pair| match pair {
        (Number::Int(left), Number::Int(right)) => Some(left.cmp(&right)),
        (Number::Float(left), Number::Float(right)) => left.partial_cmp(&right),
        (Number::Int(left), Number::Float(right)) => mixed(left, right),
        (Number::Float(left), Number::Int(right)) => mixed(right, left).map(Ordering::reverse),
    });
    ordering.map_or(0, |ordering| (ordering as i8 + 2) as u8)
}
