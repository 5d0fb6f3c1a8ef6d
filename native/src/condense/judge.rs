//! Judges a token by what stands around it: whether it may vary, what it measures, and whether it shows an error.
//!
//! Before you make it ask anything new about a piece with a digit, read `shapes.rs`.

use super::line::{DependsOn, Span, Token, Tokens};
use super::scan::{self, is_digits};
use super::words::*;

const HEADER_TOKENS: usize = 12;
const LONG_HEADER_TOKENS: usize = 48;
const REASON_PHRASES: [&str; 5] =
    [" Internal Server", " Not Implemented", " Bad Gateway", " Service Unavail", " Gateway Time"];
const GRPC_FAILURES: [&str; 11] =
    ["2", "4", "12", "13", "14", "15", "unknown", "unimplemented", "internal", "dataloss", "data_loss"];
pub const LONGEST_NAME: usize = 8;
pub const SHORTEST_TRACE_ID: usize = 32;

/// Where a token stands.
pub struct Place<'a> {
    pub texts: &'a [u8],
    pub piece: &'a [u8],
    pub rest: &'a [u8],
    pub is_linked: bool,
    /// Among the tokens of its text.
    pub index: usize,
}

/// What matters of the token before, if it is linked.
#[derive(Clone, Copy)]
struct Previous {
    class: Class,
    key: u32,
    text: Span,
    is_key: bool,
    is_alphabetic: bool,
}

impl Previous {
    const NOTHING: Self = Self { class: Class::Time, key: 0, text: Span::EMPTY, is_key: false, is_alphabetic: false };

    #[inline(always)]
    fn of(token: &Token) -> Self {
        let Piece { class, flags: key, is_alphabetic, .. } = token.piece;
        Self { class, key, text: token.text, is_key: token.is_key, is_alphabetic }
    }
}

/// A level and a date, such as `E0302`.
#[inline(always)]
pub fn is_klog_header(piece: &[u8]) -> bool {
    matches!(piece, [b'I' | b'W' | b'E' | b'F', date @ ..] if date.len() == 4 && is_digits(date, 4))
}

pub fn is_status(number: i32) -> bool {
    matches!(number, 101 | 200..207 | 301..309 | 400..432 | 444 | 451 | 460 | 494..512 | 520..528)
}

fn is_capitalized(word: &[u8]) -> bool {
    matches!(word, [b'A'..=b'Z', ..] | [0xc3, 0x80..=0x9e, ..] | [0xce, 0x91..=0xa9, ..] | [0xd0, 0x80..=0xaf, ..])
}

/// Judge the line's last token. If it is a unit, it becomes part of the one before it.
#[inline(always)]
pub fn judge_last(vocabulary: &Vocabulary, line: &mut Tokens, place: &Place) {
    let [.., earlier, token] = &mut line.tokens[..] else { return };
    let previous = if place.is_linked { Previous::of(earlier) } else { Previous::NOTHING };
    let (key, flags, text) = (previous.key, token.piece.flags, token.text);
    line.is_trouble |= flags & TROUBLE != 0;
    if flags & (UNIT | TROUBLE) != 0 && previous.class == Class::Number {
        return after_number(vocabulary, line, place);
    }
    token.has_key = previous.is_key || (matches!(token.before, b':' | b'=') && previous.class < Class::Number);
    if previous.class < Class::Number && (token.has_key || previous.is_alphabetic) && !previous.text.is_empty() {
        token.label = previous.text;
    }
    let is_fraction = || token.before == b',' && place.index > 0 && earlier.text.of(place.texts).contains(&b':');
    let is_duration = || key & (DURATION_KEY | TIME_KEY) == DURATION_KEY && is_digits(place.piece, usize::MAX);
    match token.piece.class {
        _ if previous.is_key && key & IGNORED != 0 => token.make_time(),
        Class::Number if key & DATE != 0 || is_fraction() => token.make_time(),
        Class::Time if !is_duration() => {
            if key & (DURATION_KEY | TIME_KEY) == DURATION_KEY {
                token.depends_on = DependsOn::Words;
            }
            if let Some(duration) = duration_in(place.piece, key) {
                (token.piece.class, token.quantity, token.measure) = (Class::Number, Some(duration), Measure::Duration);
            }
        }
        Class::Number | Class::Time => judge_number(vocabulary, line, key, place),
        _ => judge_word(line, previous, place),
    }
    if key & TRACE_KEY != 0 || place.piece.len() >= SHORTEST_TRACE_ID {
        line.trace_ids.push((text, key & TRACE_KEY != 0));
    }
    if previous.is_key
        && key & TIME_KEY != 0
        && let Some(token) = line.tokens.last_mut()
        && !(token.quantity.is_some_and(|quantity| quantity < 1e9) || token.piece.flags & OUTCOME != 0)
    {
        token.make_time();
    }
}

/// What looks like a time may be a proxy's timers, of which the longest counts, or `elapsed=0:01:30.5`.
#[inline(never)]
fn duration_in(piece: &[u8], key: u32) -> Option<f64> {
    let whole = |digits: &[u8]| {
        is_digits(digits, 9).then(|| digits.iter().fold(0, |sum, digit| sum * 10 + i64::from(digit - b'0')))
    };
    if memchr::memchr_iter(b'/', piece).nth(2).is_some() {
        let timer = |part: &[u8]| part.strip_prefix(b"-").map_or_else(|| whole(part), |digits| Some(-whole(digits)?));
        let longest = piece.split(|&byte| byte == b'/').try_fold(i64::MIN, |most, part| Some(most.max(timer(part)?)));
        return longest.map(|longest| longest as f64);
    }
    if key & (DURATION_KEY | TIME_KEY) != DURATION_KEY {
        return None;
    }
    let mut halves = piece.splitn(2, |&byte| byte == b'.');
    let mut parts = halves.next()?.splitn(3, |&byte| byte == b':');
    let seconds = (0..3).try_fold(0, |sum, _| Some(sum * 60 + whole(parts.next()?)?))?;
    let fraction = halves.next().unwrap_or(b"0");
    Some((seconds * 1000 + whole(fraction)? * 1000 / 10_i64.pow(fraction.len() as u32)) as f64)
}

/// A number takes the unit after it. And the 0 of `0 errors` is literal.
#[inline(never)]
fn after_number(vocabulary: &Vocabulary, line: &mut Tokens, place: &Place) {
    let [.., number, token] = &mut line.tokens[..] else { return };
    let text = number.text.of(place.texts);
    if token.piece.flags & UNIT != 0 && token.before == b' ' && place.rest[0] != b'=' {
        if let (Some(quantity), Some((measure, factor))) = (number.quantity, vocabulary.unit(place.piece))
            && text.last().is_some_and(u8::is_ascii_digit)
        {
            (number.quantity, number.measure) = (Some(quantity * factor), measure);
            (number.text.end, number.is_id) = (token.text.end, false);
        }
        number.status = 0;
        line.tokens.pop();
        return;
    }
    if token.piece.flags & TROUBLE != 0 && text == b"0" {
        number.make_code(hash(b"0"));
    }
    let previous = Previous::of(number);
    token.has_key = matches!(token.before, b':' | b'=') && previous.class < Class::Number;
    if token.has_key {
        token.label = previous.text;
    }
    if token.piece.class < Class::Number {
        judge_word(line, previous, place);
    }
}

#[inline(always)]
fn judge_word(line: &mut Tokens, previous: Previous, place: &Place) {
    if let Some(token) = line.tokens.last_mut()
        && token.piece.flags & (HTTP | CODE_KEY) == HTTP
        && let Some(status) = place.piece.last_chunk::<3>().and_then(|digits| scan::integer(digits))
    {
        token.status = -1;
        judge_code(line, STATUS_KEY, place, Some(status));
    }
    let [.., earlier, token] = &mut line.tokens[..] else { return };
    let (key, before) = (previous.key, token.before);
    let (class, flags) = (token.piece.class, token.piece.flags);
    let rest = place.rest;
    token.is_key = scan::ends_key(rest);
    if token.is_key {
        token.piece.class = Class::Literal;
        return;
    } else if key & (TEXT_KEY | CODE_KEY | LEVEL_KEYS) != 0 && token.piece.is_plain {
        token.make_code(token.piece.spelling);
    } else if class == Class::Word && previous.is_key && (rest[0] != b' ' || before == b'=') {
        token.piece.class = Class::Name;
    } else if class == Class::Word && before == b' ' && previous.is_alphabetic {
        let fills_quotes = earlier.before == b'"' && earlier.has_key && matches!(rest[0], 0 | b'"');
        if matches!(previous.class, Class::Word | Class::Name)
            && (fills_quotes || (is_capitalized(place.piece) && is_capitalized(previous.text.of(place.texts))))
        {
            (earlier.piece.class, token.piece.class) = (Class::Name, Class::Name);
        }
    } else if class == Class::Word {
        token.is_loose = !matches!(before, b'=' | b'"' | b'\'' | b'(');
    }
    if token.has_key && key & STATUS_KEY != 0 {
        line.has_failed |= flags & TROUBLE != 0 && !is_among(place.piece, &["no_error", "noerror"]);
        line.has_failed |= is_grpc_failure(token, place);
    }
    if flags & (SEVERE | MILD | TROUBLE) != 0 || matches!(place.piece, [_] | b"E!") {
        note_severity(line, previous, place);
    }
}

fn is_among(piece: &[u8], words: &[&str]) -> bool {
    words.iter().any(|word| piece.eq_ignore_ascii_case(word.as_bytes()))
}

fn is_grpc_failure(token: &Token, place: &Place) -> bool {
    let start = token.label.of(place.texts).get(..4);
    start.is_some_and(|start| start.eq_ignore_ascii_case(b"grpc")) && is_among(place.piece, &GRPC_FAILURES)
}

fn is_joined_severity(piece: &[u8]) -> bool {
    matches!(piece, b"E!" | b"ERR!")
        || piece.starts_with(b"ERROR/")
        || piece.starts_with(b"CRITICAL/")
        || piece.ends_with(b".ERROR")
        || piece.ends_with(b".CRITICAL")
}

#[inline(never)]
fn note_severity(line: &mut Tokens, previous: Previous, place: &Place) {
    let &Place { piece, rest, index, .. } = place;
    if index < HEADER_TOKENS && is_joined_severity(piece) {
        line.note_severity(true, false);
    }
    let Some((token, earlier)) = line.tokens.split_last() else { return };
    let is_letter = matches!(piece, [b'D' | b'E' | b'F' | b'I' | b'T' | b'V' | b'W']);
    if !is_letter && token.piece.flags & (SEVERE | MILD) == 0 {
        return;
    }
    let key = if token.has_key { previous.key } else { 0 };
    let is_severe = if is_letter { matches!(piece, b"E" | b"F") } else { token.piece.flags & SEVERE != 0 };
    let is_number = |token: &Token| token.piece.class >= Class::Number;
    let is_upper = !piece.iter().any(u8::is_ascii_lowercase);
    let stands_out =
        if key & LEVEL_KEYS != 0 || (previous.is_key && matches!(previous.text.of(place.texts), b"at" | b"s")) {
            true
        } else if is_letter {
            (2..HEADER_TOKENS).contains(&index) && rest[0] == b' ' && earlier.last().is_some_and(is_number)
        } else if index < LONG_HEADER_TOKENS && is_upper && rest.starts_with(b":  ") {
            true
        } else if index < HEADER_TOKENS && key == 0 && token.piece.is_alphabetic {
            let is_first_word = !token.has_key && earlier[earlier.len() - index..].iter().all(is_number);
            let is_bracketed =
                matches!((token.before, rest), (_, [b']', ..]) | (b'[' | b'<', [b'>', ..] | [b' ', b' ', ..]));
            let is_after_prefix = (token.before == b':' && !place.is_linked) || previous.key & SEVERE != 0;
            let is_after_time = index > 0 && earlier.last().is_some_and(|each| each.piece.class == Class::Time);
            is_upper
                || is_bracketed
                || (matches!(rest[0], b':' | b'\t') && (is_first_word || is_after_prefix))
                || (is_first_word && is_after_time && !piece.iter().any(u8::is_ascii_uppercase))
        } else {
            false
        };
    if stands_out {
        line.note_severity(is_severe, key & LEVEL_KEYS != 0);
    }
}

/// Levels, statuses and codes stay literal.
#[inline(never)]
fn judge_number(vocabulary: &Vocabulary, line: &mut Tokens, key: u32, place: &Place) {
    let Some(token) = line.tokens.last_mut() else { return };
    let &Place { piece, rest, .. } = place;
    token.piece.class = Class::Number;
    let number = scan::integer(piece);
    let may_be_code = key & (CODE_KEY | LEVEL_KEYS) != 0;
    if may_be_code || matches!(number, Some(500..=504)) || is_klog_header(piece) {
        token.depends_on = DependsOn::Words;
    }
    let is_code = may_be_code && (number.is_some() || scan::is_code(piece));
    if is_code && !(token.before == b' ' && scan::is_counted(rest)) {
        token.make_code(hash(piece));
        token.status = -i16::from(key & STATUS_KEY != 0);
        return judge_code(line, key, place, number);
    }
    match (piece, rest, number) {
        (.., Some(500..=504)) if REASON_PHRASES.iter().any(|phrase| rest.starts_with(phrase.as_bytes())) => {
            token.make_code(hash(piece));
            token.status = -1;
            judge_code(line, STATUS_KEY, place, number);
        }
        (b"0", ..) if key & TROUBLE != 0 => token.make_code(hash(piece)),
        ([level, ..], [b' ', b'0'..=b'9', ..], _) if is_klog_header(piece) => {
            token.make_code(hash(&piece[..1]));
            line.note_severity(matches!(level, b'E' | b'F'), false);
        }
        (_, [b'>', ..], Some(priority)) if place.index == 0 && token.before == b'<' => {
            token.make_code(hash(piece));
            line.note_severity(priority & 7 <= 3, false);
        }
        _ => {
            token.is_id = key & ID_KEY != 0;
            if let Some((quantity, measure)) = vocabulary.quantity(piece) {
                token.quantity = Some(quantity);
                token.measure = if measure == Measure::Plain { measure_of(key) } else { measure };
                let is_long = piece.len() > scan::LONGEST_INTEGER && is_digits(piece, usize::MAX);
                token.is_id = token.measure == Measure::Plain && (token.is_id || is_long);
            } else if piece.len() > LONGEST_NAME && !piece.iter().any(|byte| matches!(byte, b'.' | b':')) {
                token.is_id = true;
            }
            if piece.len() == 3 && token.measure == Measure::Plain && token.before != b'(' && !token.is_id {
                token.status = number.filter(|&number| is_status(number)).unwrap_or(0) as i16;
            }
        }
    }
}

fn measure_of(key: u32) -> Measure {
    match key {
        _ if key & DURATION_KEY != 0 => Measure::Duration,
        _ if key & PERCENTAGE_KEY != 0 => Measure::Percentage,
        _ if key & SIZE_KEY != 0 => Measure::Size,
        _ => Measure::Plain,
    }
}

fn judge_code(line: &mut Tokens, key: u32, place: &Place, number: Option<i32>) {
    let Some((token, earlier)) = line.tokens.split_last() else { return };
    match number {
        None => {
            line.is_trouble = true;
            line.has_failed |= key & STATUS_KEY != 0 && place.piece == b"5xx";
        }
        Some(number) if key & LEVEL_KEYS != 0 => judge_level(line, key, place, number),
        Some(number) => {
            let is_exit = || earlier.iter().rev().take(3).any(|each| each.piece.flags & EXIT_KEY != 0);
            line.is_trouble |= !matches!(number, 0 | 100..400);
            line.has_failed |= key & STATUS_KEY != 0 && (matches!(number, 500..600) || is_grpc_failure(token, place));
            line.has_failed |= matches!(number, 1..100 | 125..160 | 255) && is_exit();
        }
    }
}

fn judge_level(line: &mut Tokens, key: u32, place: &Place, number: i32) {
    let Some(&Token { label, before, has_key, .. }) = line.tokens.last() else { return };
    let is_severe = if key & PRIORITY_KEY != 0 {
        number & 7 <= 3 && label.of(place.texts) != b"priority"
    } else if key & OTLP_LEVEL_KEY != 0 {
        number >= 17
    } else {
        line.is_trouble |= number >= 40;
        matches!(number, 1..=3 | 50 | 60)
    };
    if is_severe && has_key {
        line.note_severity(true, before == b'"');
    } else if key & LEVEL_KEY != 0 && before == b'"' && matches!(number, 10 | 20 | 30 | 40) {
        line.note_severity(false, true);
    }
}
