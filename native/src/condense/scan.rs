//! Finding where the pieces of a text end. In the Python kernel, the regular expressions of `tokens.py` do this.

/// How many zeros follow a text. They act as its end does, and let a short piece be read in one step.
pub const PADDING: usize = 16;

pub const LONGEST_INTEGER: usize = 6;

const DELIMITER: u8 = 1;
const DIGIT: u8 = 2;

const BYTES: [u8; 256] = {
    let (mut table, mut byte) = ([0; 256], 0);
    while byte < 256 {
        table[byte] = match byte as u8 {
            0..=b' ' | b'=' | b',' | b';' | b':' | b'|' | b'(' | b')' | b'[' | b']' | b'{' | b'}' => DELIMITER,
            b'<' | b'>' | b'"' | b'\'' | b'`' | b'.' | b'\\' => DELIMITER,
            b'0'..=b'9' => DIGIT,
            _ => 0,
        };
        byte += 1;
    }
    table
};

#[inline(always)]
fn is(text: &[u8], at: usize, class: u8) -> bool {
    text.get(at).is_some_and(|&byte| BYTES[usize::from(byte)] == class)
}

fn run(text: &[u8], at: usize, test: impl Fn(&u8) -> bool) -> usize {
    at + text.get(at..).map_or(0, |rest| rest.iter().take_while(|byte| test(byte)).count())
}

#[inline(never)]
fn path_end(text: &[u8], start: usize) -> usize {
    let mut end = run(text, start, |&byte| BYTES[usize::from(byte)] != DELIMITER || matches!(byte, b'=' | b':' | b'.'));
    while is(text, end - 1, DELIMITER) {
        end -= 1;
    }
    end
}

pub fn is_digits(text: &[u8], most: usize) -> bool {
    (1..=most).contains(&text.len()) && text.iter().all(u8::is_ascii_digit)
}

/// How many bytes of each sort a piece has. It is right only for a piece of fewer than 256 bytes.
#[derive(Clone, Copy, Default)]
pub struct Counts(u64);

impl Counts {
    /// What each byte adds. The highest bit marks a delimiter.
    const OF: [u64; 256] = {
        let (mut table, mut byte) = ([0; 256], 0);
        while byte < 256 {
            let place = match byte as u8 {
                b'0'..=b'9' => 0,
                b'a'..=b'z' | b'A'..=b'Z' => 1,
                b':' => 2,
                b'-' => 3,
                b'/' | b'%' | 0xc3.. => 4,
                _ => 5,
            };
            table[byte] = 1 << (8 * place) | ((BYTES[byte] == DELIMITER) as u64) << 63;
            byte += 1;
        }
        table
    };

    /// Digits, letters, colons, dashes, bytes that need a closer look, and the rest.
    pub fn get(self) -> [u8; 6] {
        let [counts @ .., _, _] = self.0.to_le_bytes();
        counts
    }
}

/// Where the piece at `start` ends, which is `start` if there is none, and its counts. A path has no counts.
#[inline(always)]
pub fn piece_end(text: &[u8], start: usize) -> (usize, Counts) {
    if text[start] == b'/' {
        return (path_end(text, start), Counts::default());
    }
    // While the piece could be a MAC or IPv6 address, `group` is where its latest group of hex digits starts.
    let (mut at, mut seen, mut group) = (start, 0_u64, start);
    loop {
        let byte = text[at];
        let added = Counts::OF[usize::from(byte)];
        if added >> 63 != 0 {
            match byte {
                b' ' => break,
                b':' => {
                    let next = at + 1 + usize::from(text[at + 1] == b':');
                    if (1..=4).contains(&(at - group))
                        && text[next].is_ascii_hexdigit()
                        && text[group..at].iter().all(u8::is_ascii_hexdigit)
                    {
                        seen = seen.wrapping_add(added.wrapping_mul((next - at) as u64));
                        (at, group) = (next, next);
                        continue;
                    } else if !(is(text, at + 1, DIGIT) && is(text, at.wrapping_sub(1), DIGIT)) {
                        break;
                    }
                }
                b'.' if !is(text, at + 1, DELIMITER) && (at == 0 || text[at - 1] != b'.') => {}
                b'\\' if !matches!(text[at + 1], b'n' | b't' | b'r' | b'"') => {}
                _ => break,
            }
        }
        (seen, at) = (seen.wrapping_add(added), at + 1);
    }
    (at, Counts(seen))
}

/// Where the delimiter at `at` ends. An escape such as `\n` is one, and so is a colour.
#[inline(always)]
pub fn delimiter_end(text: &[u8], at: usize) -> usize {
    match text[at] {
        0x1b => colour_end(text, at).unwrap_or(at + 1),
        byte => at + 1 + usize::from(byte == b'\\'),
    }
}

/// It reads eight bytes at a time, which the padding allows.
#[inline(always)]
pub fn next_digit(text: &[u8], mut at: usize) -> Option<usize> {
    const ONES: u64 = u64::MAX / 255;
    while at < text.len() - PADDING {
        let values = u64::from_le_bytes(*text[at..].first_chunk()?) ^ (ONES * u64::from(b'0'));
        let below_ten = values.wrapping_sub(ONES * 10) & !values & (ONES << 7);
        if below_ten != 0 {
            return Some(at + below_ten.trailing_zeros() as usize / 8);
        }
        at += 8;
    }
    None
}

#[inline(always)]
pub fn is_address(piece: &[u8]) -> bool {
    piece.starts_with(b"0x") || piece.starts_with(b"+0x")
}

/// Where the ANSI colour at `at` ends, if there is one.
#[cold]
fn colour_end(text: &[u8], at: usize) -> Option<usize> {
    let end = run(text, at + 2, |byte| matches!(byte, b'0'..=b'9' | b';'));
    (text[at..].starts_with(b"\x1b[") && text.get(end) == Some(&b'm')).then_some(end + 1)
}

pub fn is_frame(line: &[u8]) -> bool {
    match line {
        [b'\t', ..] | [b'\\', b't', ..] => true,
        [b' ', b' ', ..] => {
            let rest = &line[run(line, 0, |&byte| byte == b' ')..];
            rest.starts_with(b"at ") || rest.starts_with(b"File ")
        }
        _ => false,
    }
}

#[inline(always)]
pub fn ends_key(rest: &[u8]) -> bool {
    match rest[0] {
        b'"' | b'\'' => rest[1] == b':',
        b'\\' => rest[1..].starts_with(b"\":"),
        next => next == b'=',
    }
}

fn product_name_end(text: &[u8], at: usize) -> usize {
    run(text, at, |&byte| byte.is_ascii_alphabetic() || byte == b'-')
}

#[inline(never)]
pub fn is_user_agent(piece: &[u8]) -> bool {
    let slash = product_name_end(piece, 0);
    let version = slash + 1 + usize::from(piece.get(slash + 1) == Some(&b'v'));
    let dot = run(piece, version, u8::is_ascii_digit);
    let is_product = piece[0].is_ascii_alphabetic() && piece.get(slash) == Some(&b'/') && !piece.starts_with(b"HTTP/");
    is_product && dot > version && piece.get(dot) == Some(&b'.') && is(piece, dot + 1, DIGIT)
}

#[cold]
pub fn user_agent_end(text: &[u8], mut at: usize) -> usize {
    loop {
        at = match text[at..] {
            [b' ', b'(', ..] => match text[at + 2..].iter().take(201).position(|byte| b"()\"\0".contains(byte)) {
                Some(length) if text[at + 2 + length] == b')' => at + 3 + length,
                _ => return at,
            },
            [b' ', b'A'..=b'Z', ..] => match product_name_end(text, at + 1) {
                slash if text.get(slash) == Some(&b'/') && is(text, slash + 1, DIGIT) => {
                    run(text, slash + 1, |&byte| byte.is_ascii_alphanumeric() || byte == b'.')
                }
                _ => return at,
            },
            _ => return at,
        };
    }
}

#[inline(always)]
pub fn integer(piece: &[u8]) -> Option<i32> {
    let (sign, digits) = piece.strip_prefix(b"-").map_or((1, piece), |digits| (-1, digits));
    let add = |sum, byte: &u8| byte.is_ascii_digit().then(|| sum * 10 + i32::from(byte - b'0'));
    (1..=LONGEST_INTEGER).contains(&digits.len()).then(|| Some(sign * digits.iter().try_fold(0, add)?))?
}

/// After a number, a plural shows that it is no code.
pub fn is_counted(rest: &[u8]) -> bool {
    let rest = &rest[..rest.len().min(24)];
    let (word, after) = rest.split_at(run(rest, 1, u8::is_ascii_lowercase).min(rest.len()));
    let is_plural = matches!(word, [b' ', _, _, .., letter, b's'] if !b"su".contains(letter));
    is_plural && !matches!(after, [b'=' | b':', ..])
}

pub fn is_code(piece: &[u8]) -> bool {
    let is_capital = |byte: &u8| byte.is_ascii_digit() || byte.is_ascii_uppercase();
    match piece {
        [b'0', b'x', hex @ ..] => (1..=8).contains(&hex.len()) && hex.iter().all(u8::is_ascii_hexdigit),
        [b'A'..=b'Z', rest @ ..] => {
            (1..=11).contains(&rest.len()) && rest.iter().all(|byte| is_capital(byte) || b"_-".contains(byte))
        }
        [b'1'..=b'5', b'x', b'x'] | [b'1'..=b'5', b'.', b'0'..=b'9', b'.', b'0'..=b'9'] => true,
        [b'-', digits @ ..] => digits.len() >= 7 && is_digits(digits, 10),
        [b'0'..=b'9', b'0'..=b'9', rest @ ..] => rest.len() == 3 && rest.iter().all(is_capital),
        _ => false,
    }
}

/// Give text in other scripts the ASCII punctuation and the spaces by which the scanner finds its words.
#[cold]
pub fn put_spaced(out: &mut Vec<u8>, mut text: &[u8]) {
    let (start, mut in_ideographs) = (out.len(), false);
    while let [first, ..] = *text {
        let (plain, length) = match *text {
            [0xef, 0xbc, last @ 0x81..=0xa0, ..] => (Some(last - 0x60), 3),
            [0xe3, 0x80, 0x80..=0x91, ..] => (Some(b','), 3),
            [0xe3..=0xef, 0x80..=0xbf, 0x80..=0xbf, ..] => (None, 3),
            _ => (Some(first), 1),
        };
        let is_boundary = matches!(
            (&out[start..], plain),
            ([.., b'0'..=b'9'], Some(0xc3..=0xe1)) | ([.., 0xc3..=0xdf, 0x80..=0xbf], Some(b'0'..=b'9'))
        );
        if is_boundary || in_ideographs != plain.is_none() {
            out.push(b' ');
        }
        in_ideographs = plain.is_none();
        out.extend_from_slice(plain.as_ref().map_or(&text[..length], std::slice::from_ref));
        text = &text[length..];
    }
    out.extend(in_ideographs.then_some(b' '));
}
