//! The forms that a trace id takes.

use super::words::hash;

#[derive(Clone, Copy)]
pub struct TraceId {
    pub bits: u64,
    pub is_sure: bool,
}

fn is_hex(text: &[u8]) -> bool {
    // With no early exit, this compiles to vector instructions.
    text.iter().fold(true, |all, byte| all & matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// The value of the last 16 of some hex digits.
fn last_bits(digits: &[u8]) -> u64 {
    digits[digits.len() - 16..].iter().fold(0, |bits, &digit| bits << 4 | u64::from(digit % 16 + 9 * (digit >> 6)))
}

/// The trace id in a `traceparent`, or in a trace id joined to a span id.
fn with_span(text: &[u8]) -> Option<&[u8]> {
    let text = if text.get(2) == Some(&b'-') && is_hex(&text[..2]) { &text[3..] } else { text };
    let (trace, rest) = text.split_at_checked(32)?;
    let (span, flags) = rest.strip_prefix(b"-")?.split_at_checked(16)?;
    let has_ended = flags.is_empty() || (flags.len() == 3 && flags[0] == b'-' && is_hex(&flags[1..]));
    (has_ended && is_hex(trace) && is_hex(span)).then_some(trace)
}

/// With no key, it takes a `traceparent`, a trace id joined to a span id, and as a guess 32 hex digits.
pub fn trace_id_of(text: &[u8], has_key: bool) -> Option<TraceId> {
    let (bits, is_sure) = if let Some(trace) = with_span(text) {
        (last_bits(trace), true)
    } else if has_key {
        let last = text.rsplit(|&byte| byte == b'/').next().unwrap_or(text);
        if matches!(last.len(), 16 | 32) && last.iter().all(u8::is_ascii_hexdigit) {
            (last_bits(last), true)
        } else {
            (if text.iter().any(|byte| matches!(byte, b'1'..=b'9')) { hash(text) } else { 0 }, true)
        }
    } else {
        (if text.len() == 32 && is_hex(text) { last_bits(text) } else { 0 }, false)
    };
    (bits != 0).then_some(TraceId { bits, is_sure })
}
