//! Splits a record into tokens, and decides which of them may vary between records of one pattern.

use std::io::Write;
use std::ops::Range;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::scan::{self, PADDING, is_digits};
use super::words::*;
use crate::types::{Path, Record, Step};
use crate::values::json_text::put_json;
use crate::values::paths;
use crate::values::walk::{self, Kind, Number};

const MAX_RECORD_BYTES: usize = 256 << 10;
const MAX_TOKENS: usize = 8192;
const MAX_DEPTH: usize = 16;

#[derive(Clone, Copy, Default)]
pub struct Token {
    pub piece: Piece,
    /// Where its text is in the line's.
    start: u32,
    end: u32,
    pub before: u8,
    pub steady: bool,
    pub is_hidden: bool,
    is_key: bool,
    status: i16,
}

impl Token {
    fn make_literal(&mut self, spelling: &[u8]) {
        (self.piece.class, self.piece.spelling) = (Class::Literal, hash(spelling));
    }

    /// In a stack frame, all but an address is literal. Returns whether it is.
    #[inline(never)]
    fn keep_as_frame(&mut self, piece: &[u8]) -> bool {
        let is_literal = !piece.starts_with(b"0x") && !piece.starts_with(b"+0x");
        if is_literal {
            self.make_literal(piece);
            self.piece.is_alphabetic = piece.iter().all(u8::is_ascii_alphabetic);
        }
        is_literal
    }

    /// A number takes the unit after it, which is then no token. And the 0 of `0 errors` is literal.
    #[inline(never)]
    fn takes(&mut self, next: &Token, rest: &[u8], texts: &[u8]) -> bool {
        if self.piece.class != Class::Number {
            return false;
        } else if next.piece.flags & UNIT != 0 && next.before == b' ' && rest[0] != b'=' {
            (self.steady, self.status) = (false, 0);
            return true;
        } else if next.piece.flags & ERROR != 0 && texts[self.start as usize..self.end as usize] == *b"0" {
            self.make_literal(b"0");
        }
        false
    }

    pub fn has_text(&self) -> bool {
        self.start < self.end
    }
}

#[derive(Default)]
pub struct Line {
    pub tokens: Vec<Token>,
    pub source: u64,
    pub is_error: bool,
    message: Option<Range<usize>>,
    /// The keys and strings that the tokens are parts of, end to end.
    texts: Vec<u8>,
    pub hidden: Vec<Vec<u8>>,
}

impl Line {
    #[inline(always)]
    pub fn text(&self, token: &Token) -> &[u8] {
        &self.texts[token.start as usize..token.end as usize]
    }

    pub fn message(&self) -> Option<&[u8]> {
        self.message.clone().map(|range| &self.texts[range])
    }

    #[inline]
    fn hide_since(&mut self, first: usize, name: &[u8]) {
        let is_hidden = |part: &[u8]| self.hidden.iter().any(|each| each == part);
        if !self.hidden.is_empty() && name.split(|&byte| byte == b'.').any(is_hidden) {
            self.tokens[first..].iter_mut().for_each(|token| token.is_hidden = true);
        }
    }

    fn keep(&mut self, text: &[u8]) -> Range<usize> {
        self.texts.extend_from_slice(text);
        self.texts.len() - text.len()..self.texts.len()
    }
}

/// Where a map's member has its name and its value.
#[derive(Clone, Copy)]
struct Member {
    prefix: u128,
    name: u32,
    value: u32,
    end: u32,
}

impl Member {
    fn name<'a>(&self, map: &'a [u8]) -> &'a [u8] {
        &map[self.name as usize..self.value as usize]
    }
}

pub struct Tokenizer {
    vocabulary: Vocabulary,
    /// The record that was read last.
    pub line: Line,
    members: Vec<Member>,
    json: Vec<u8>,
}

/// By default, Fluentd sends its lines as binary values.
fn text_of(value: &[u8]) -> Option<&[u8]> {
    walk::text(value).or_else(|| walk::payload(value, Kind::Bin).filter(|raw| str::from_utf8(raw).is_ok()))
}

fn is_status(number: i32) -> bool {
    matches!(number, 101 | 200..207 | 301..309 | 400..432 | 444 | 451 | 460 | 494..512 | 520..528)
}

fn is_error_code(key: u16, number: Option<i32>) -> bool {
    match number {
        None => true,
        Some(number) if key & LEVELS == 0 => !matches!(number, 0 | 100..400),
        Some(number) if key & PRIORITY_KEY != 0 => number <= 3,
        Some(number) if key & OTLP_LEVEL_KEY != 0 => number >= 17,
        Some(number) => matches!(number, 1..=3 | 40..),
    }
}

/// A nil, a boolean or a number, as text.
fn spell<'a>(value: &[u8], buffer: &'a mut [u8; 330]) -> Option<&'a [u8]> {
    let mut rest = &mut buffer[..];
    let number = walk::number(value);
    match (value[0], number) {
        (_, Some(Number::Int(whole))) => write!(rest, "{whole}"),
        (_, Some(Number::Float(real))) if real.is_finite() => write!(rest, "{real:.6}"),
        (_, Some(_)) => write!(rest, "NAN"),
        (0xc0, None) => write!(rest, "null"),
        (flag, None) => write!(rest, "{}", flag == 0xc3),
    }
    .ok()?;
    let mut end = 330 - rest.len();
    if matches!(number, Some(Number::Float(_))) {
        end -= buffer[..end].iter().rev().take_while(|&&byte| byte == b'0').count();
        end -= usize::from(buffer[end - 1] == b'.');
    }
    Some(&buffer[..end])
}

impl Tokenizer {
    pub fn new(vocabulary: Vocabulary) -> Self {
        Self { vocabulary, line: Line::default(), members: Vec::new(), json: Vec::new() }
    }

    /// Returns None if the record is binary, huge or deeply nested, or is a summary already.
    pub fn read(&mut self, record: &Record, fields: &[Path]) -> Option<()> {
        if record.body.len() > MAX_RECORD_BYTES {
            return None;
        }
        let line = &mut self.line;
        line.source = xxh3_64_with_seed(&record.origin.context, xxh3_64(&record.origin.tag));
        (line.is_error, line.message) = (false, None);
        line.tokens.clear();
        line.texts.clear();
        self.members.clear();
        self.read_map(record.body, record.key_offsets, 0, !fields.is_empty())?;
        for (index, path) in fields.iter().enumerate() {
            let piece = Piece { spelling: xxh3_64(b""), ..Piece::default() };
            self.line.tokens.push(Token { piece, before: b'{', ..Token::default() });
            if let Some(value) = paths::read(record, path) {
                let first = self.line.tokens.len();
                self.read_value(&value, false, 1)?;
                for step in path {
                    if let Step::Key(name) = step {
                        self.line.hide_since(first, name);
                    }
                }
                if index == 0 {
                    self.line.message = text_of(&value).map(|text| self.line.keep(text));
                }
            }
        }
        self.find_status();
        Some(())
    }

    fn read_map(&mut self, map: &[u8], key_offsets: &[u16], depth: usize, only_levels: bool) -> Option<()> {
        let head = walk::head(map, 0).ok().filter(|head| head.kind == Kind::Map)?;
        let (first, mut at) = (self.members.len(), head.start);
        for index in 1..head.length + 1 {
            let key = walk::head(map, at).ok()?;
            let is_text = key.kind == Kind::Str && key.length > 0;
            let (name, value) = if is_text { (key.start, key.next()) } else { (at, walk::skip(map, at).ok()?) };
            at = match key_offsets.get(index) {
                Some(&next) => next.into(),
                None if index == key_offsets.len() => map.len(),
                None => walk::skip(map, value).ok()?,
            };
            let prefix = prefix(&map[name..], value - name);
            self.members.push(Member { prefix, name: name as u32, value: value as u32, end: at as u32 });
        }
        self.members[first..].sort_by(|a, b| a.prefix.cmp(&b.prefix).then_with(|| a.name(map).cmp(b.name(map))));
        for index in first..first + head.length {
            let member = self.members[index];
            let piece = *self.vocabulary.classify(&map[member.name as usize..], member.name(map).len());
            let first_token = self.line.tokens.len();
            self.read_member(
                member.name(map),
                piece,
                &map[member.value as usize..member.end as usize],
                depth,
                only_levels,
            )?;
            self.line.hide_since(first_token, member.name(map));
        }
        self.members.truncate(first);
        Some(())
    }

    fn read_member(
        &mut self,
        name: &[u8],
        mut piece: Piece,
        item: &[u8],
        depth: usize,
        only_levels: bool,
    ) -> Option<()> {
        let kind = walk::head(item, 0).ok()?.kind;
        let (flags, line) = (piece.flags, &mut self.line);
        let is_outer = flags & OUTER_SOURCE != 0 && depth <= 1 && !(kind == Kind::Map && name == b"source");
        if flags & SUMMARY != 0 && kind == Kind::Map {
            return None;
        } else if flags & SOURCE != 0 || is_outer {
            line.source = xxh3_64_with_seed(item, line.source);
            return Some(());
        } else if only_levels && flags & LEVELS == 0 {
            return if kind == Kind::Map && depth < 2 { self.read_map(item, &[], depth + 1, true) } else { Some(()) };
        }
        let message = if depth == 0 && flags & MESSAGE != 0 && line.message.is_none() { text_of(item) } else { None };
        line.is_error |= flags & ERROR != 0 && !matches!(item, [0xc0 | 0xa0 | 0xc2 | 0]);
        if piece.is_respelled || piece.class >= Class::Number {
            piece.spelling = hash(name);
        }
        piece.class = Class::Literal;
        let Range { start, end } = if message.is_some() { 0..0 } else { line.keep(name) };
        line.tokens.push(Token {
            piece,
            start: start as u32,
            end: end as u32,
            before: b'{',
            is_key: true,
            ..Token::default()
        });
        if let Some(text) = message {
            line.message = Some(line.keep(text));
            if text.starts_with(b"{\"") {
                let mut json = std::mem::take(&mut self.json);
                json.clear();
                let read = put_json(&mut json, text, MAX_DEPTH).ok().map(|()| self.read_value(&json, false, 2));
                self.json = json;
                if let Some(read) = read {
                    return read;
                }
            }
        }
        if flags & IGNORED == 0 || matches!(kind, Kind::Array | Kind::Map) {
            self.read_value(item, message.is_none(), depth + 1)?;
        }
        Some(())
    }

    fn read_value(&mut self, value: &[u8], has_key: bool, depth: usize) -> Option<()> {
        let head = walk::head(value, 0).ok().filter(|_| depth <= MAX_DEPTH && self.line.tokens.len() <= MAX_TOKENS)?;
        match head.kind {
            Kind::Ext => Some(()),
            Kind::Map => self.read_map(value, &[], depth, false),
            Kind::Array => {
                let mut at = head.start;
                (0..head.length).try_for_each(|index| {
                    let end = walk::skip(value, at).ok()?;
                    self.read_value(&value[std::mem::replace(&mut at, end)..end], has_key && index == 0, depth + 1)
                })
            }
            Kind::Str | Kind::Bin => self.read_text(text_of(value)?, has_key),
            _ => self.read_text(spell(value, &mut [0; 330])?, has_key),
        }
    }

    fn read_text(&mut self, text: &[u8], has_key: bool) -> Option<()> {
        let (kept, line) = (self.line.keep(text), &mut self.line);
        line.texts.extend_from_slice(&[0; PADDING]);
        let (base, length, first) = (kept.start, text.len(), line.tokens.len());
        let (text, tokens) = (&line.texts[base..], &mut line.tokens);
        let mut at = 0;
        let (mut before, mut linked) = (if has_key { b'"' } else { 0 }, has_key);
        // While in a stack frame: the first byte of the line end that began it.
        let mut frame = if scan::is_frame(text) { b'\n' } else { 0 };
        // Where the tokens of this line begin, unless it is the text's first.
        let mut later_line = MAX_TOKENS;
        let nothing = Token::default();
        while at < length {
            let (end, counts) = scan::piece_end(text, at);
            if end > at {
                if tokens.len() > MAX_TOKENS {
                    return None;
                }
                // It is filled in its place, because copying a token that was just changed stalls the processor.
                tokens.push(Token { start: (base + at) as u32, end: (base + end) as u32, before, ..Token::default() });
                let is_first = tokens.len() == first + 1;
                let [.., previous, token] = &mut tokens[..] else { return None };
                let (piece, rest) = text[at..].split_at(end - at);
                let start = std::mem::replace(&mut at, end);
                if frame != 0 && token.keep_as_frame(piece) {
                    (before, linked) = (b' ', true);
                    continue;
                }
                let (vocabulary, ahead) = (&mut self.vocabulary, &text[start..]);
                match vocabulary.number_class(ahead, piece.len(), counts) {
                    Some(class) => token.piece.class = class,
                    None => token.piece = *vocabulary.classify(ahead, piece.len()),
                }
                line.is_error |= token.piece.flags & ERROR != 0;
                if before == b'"' && token.piece.flags == 0 && scan::is_user_agent(piece) {
                    (token.piece.class, at) = (Class::Number, scan::user_agent_end(text, end));
                } else if token.piece.flags & (UNIT | ERROR) != 0 && linked && previous.takes(token, rest, &line.texts)
                {
                    tokens.pop();
                } else {
                    line.is_error |= judge(token, if linked { previous } else { &nothing }, piece, rest, is_first);
                }
                (before, linked) = (b' ', true);
                at += usize::from(text[at] == b' ');
                continue;
            }
            let (byte, is_escape) = (text[at], text[at] == b'\\');
            let delimiter = if is_escape { text[at + 1] } else { byte };
            at = match byte {
                0 => return None,
                0x1b => scan::colour_end(text, at).unwrap_or(at + 1),
                _ => at + 1 + usize::from(is_escape),
            };
            if delimiter == if is_escape { b'n' } else { b'\n' } {
                (frame, linked) = (if scan::is_frame(&text[at..]) { byte } else { 0 }, false);
                if frame != 0 {
                    // Go names a function above its frame.
                    let tokens = tokens.iter_mut().skip(later_line);
                    for token in tokens.filter(|token| matches!(token.piece.class, Class::Word | Class::Name)) {
                        token.piece.class = Class::Literal;
                    }
                }
                later_line = tokens.len();
            } else if delimiter > b' ' && (!is_escape || delimiter == b'"') {
                (before, linked) = (delimiter, linked && matches!(delimiter, b'=' | b':' | b'"' | b'\'' | b'('));
                frame = if byte == b'"' && frame == b'\\' { 0 } else { frame };
            }
            at += usize::from(text[at] == b' ');
        }
        line.texts.truncate(kept.end);
        Some(())
    }

    fn find_status(&mut self) {
        let Line { tokens, texts, is_error, .. } = &mut self.line;
        if tokens.iter().fold(0, |flags, token| flags | token.piece.flags) & HTTP == 0 {
            return;
        }
        let names_status = tokens.iter().any(|token| token.status < 0);
        for (index, token) in tokens.iter_mut().filter(|token| token.status > 0).enumerate() {
            if (index == 0 && !names_status) || (500..=504).contains(&token.status) {
                token.make_literal(&texts[token.start as usize..token.end as usize]);
                *is_error |= token.status >= 400;
            }
        }
    }
}

/// Judge a token by what stands around it. Returns whether it is a code that shows an error.
#[inline(always)]
fn judge(token: &mut Token, previous: &Token, piece: &[u8], rest: &[u8], is_first: bool) -> bool {
    let (key, class, before) = (previous.piece.flags, token.piece.class, token.before);
    if key & (IGNORED | DATE) != 0
        && ((previous.is_key && key & IGNORED != 0) || (key & DATE != 0 && class == Class::Number))
    {
        (token.piece.class, token.piece.flags) = (Class::Time, 0);
    } else if class == Class::Number {
        return judge_number(token, key, piece, rest, is_first);
    } else if class != Class::Time {
        token.is_key = scan::ends_key(rest);
        let may_vary =
            || if before == b' ' { previous.piece.is_alphabetic } else { matches!(before, b'=' | b'"' | b'\'' | b'(') };
        if token.is_key || (key & (TEXT_KEY | CODE_KEY | LEVELS) != 0 && token.piece.is_plain) {
            token.piece.class = Class::Literal;
        } else if class == Class::Word && previous.is_key && (rest[0] != b' ' || before == b'=') {
            token.piece.class = Class::Name;
        } else if class == Class::Word && !may_vary() {
            token.piece.class = Class::Literal;
        }
    }
    false
}

/// Levels, statuses and codes stay literal. Returns whether it shows an error.
#[inline(never)]
fn judge_number(token: &mut Token, key: u16, piece: &[u8], rest: &[u8], is_first: bool) -> bool {
    let number = scan::integer(piece);
    let is_code = key & (CODE_KEY | LEVELS) != 0 && (number.is_some() || scan::is_code(piece));
    if is_code && !(token.before == b' ' && scan::is_counted(rest)) {
        token.make_literal(piece);
        token.status = -i16::from(key & HTTP != 0);
        return is_error_code(key, number);
    }
    match (piece, rest, number) {
        (b"0", ..) if key & ERROR != 0 => token.make_literal(piece),
        ([level @ (b'I' | b'W' | b'E' | b'F'), date @ ..], [b' ', b'0'..=b'9', ..], _)
            if date.len() == 4 && is_digits(date, 4) =>
        {
            token.make_literal(&piece[..1]);
            return matches!(level, b'E' | b'F');
        }
        (_, [b'>', ..], Some(priority)) if is_first && token.before == b'<' => {
            token.make_literal(piece);
            return priority & 7 <= 3;
        }
        _ if key & MEASURE_KEY == 0 => {
            let is_short_name = piece[0].is_ascii_alphabetic() && piece.len() <= 12;
            token.steady = (number.is_some() && piece.len() <= 5) || is_short_name || piece.starts_with(b"0x");
            token.steady |= piece.strip_suffix(b"%").is_some_and(|digits| is_digits(digits, 3));
            let status = number.filter(|&number| piece.len() == 3 && is_status(number) && token.before != b'(');
            token.status = status.unwrap_or(0) as i16;
        }
        _ => {}
    }
    false
}
