//! Splits a record into tokens.

use std::io::Write;
use std::ops::Range;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::judge::{Place, judge_last};
use super::line::{HEAD_WORDS, Line, Span, Token};
use super::scan::{self, PADDING};
use super::words::*;
use crate::formats::entries::entry_metadata;
use crate::types::{Path, Record, Step};
use crate::values::json_text::put_json;
use crate::values::paths;
use crate::values::walk::{self, Kind, Number};

const MAX_RECORD_BYTES: usize = 256 << 10;
const MAX_TOKENS: usize = 8192;
const MAX_DEPTH: usize = 16;
const DATA_DEPTH: usize = 4;
const TAIL_DEPTH: usize = 5;
const JSON_DEPTH: usize = 2;

/// How a map is read.
#[derive(Clone, Copy)]
struct Level {
    depth: usize,
    only_levels: bool,
    is_top: bool,
}

impl Level {
    fn inner(depth: usize) -> Self {
        Self { depth, only_levels: false, is_top: false }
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

/// The latest long field that named a source, such as `kubernetes`. The next record's is mostly the same.
#[derive(Default)]
struct LastSource {
    item: Vec<u8>,
    seed: u64,
    hash: u64,
}

impl LastSource {
    const LENGTHS: Range<usize> = 64..8192;

    #[inline]
    fn hash(&mut self, item: &[u8], seed: u64) -> u64 {
        if !Self::LENGTHS.contains(&item.len()) {
            return xxh3_64_with_seed(item, seed);
        }
        if self.seed != seed || self.item != item {
            item.clone_into(&mut self.item);
            (self.seed, self.hash) = (seed, xxh3_64_with_seed(item, seed));
        }
        self.hash
    }
}

pub struct Tokenizer {
    vocabulary: Vocabulary,
    /// The record that was read last.
    pub line: Line,
    members: Vec<Member>,
    json: Vec<u8>,
    last_source: LastSource,
}

/// By default, Fluentd sends its lines as binary values.
fn text_of(value: &[u8]) -> Option<&[u8]> {
    walk::text(value).or_else(|| walk::payload(value, Kind::Bin).filter(|raw| str::from_utf8(raw).is_ok()))
}

/// Fluent Bit keeps the severity and the trace id of an OTLP log beside the record.
#[inline]
fn otlp_metadata(source: &[u8]) -> Option<&[u8]> {
    let metadata = source.starts_with(b"\x92\x92\xd7\x00").then(|| entry_metadata(source))?;
    paths::member(metadata, b"otlp").filter(|otlp| walk::head(otlp, 0).is_ok_and(|head| head.kind == Kind::Map))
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
        Self {
            vocabulary,
            line: Line::default(),
            members: Vec::new(),
            json: Vec::new(),
            last_source: LastSource::default(),
        }
    }

    /// Returns None if the record is binary, huge or deeply nested, or is a summary already.
    pub fn read(&mut self, record: &Record, fields: &[Path]) -> Option<()> {
        if record.body.len() > MAX_RECORD_BYTES {
            return None;
        }
        self.line.clear(xxh3_64_with_seed(&record.origin.context, xxh3_64(&record.origin.tag)));
        self.members.clear();
        let top = Level { depth: 0, only_levels: !fields.is_empty(), is_top: true };
        self.read_map(record.body, record.key_offsets, top)?;
        for (index, path) in fields.iter().enumerate() {
            let piece = Piece { spelling: xxh3_64(b""), ..Piece::default() };
            self.line.tokens.push(Token { piece, before: b'{', ..Token::default() });
            if let Some(value) = paths::read(record, path) {
                let first = self.line.tokens.len();
                let names = path.iter().filter_map(|step| if let Step::Key(name) = step { Some(name) } else { None });
                let name = names.clone().next_back().map_or(Span::default(), |name| self.line.keep(name));
                self.read_value(&value, name, false, 1)?;
                names.for_each(|name| self.line.hide_since(first, name));
                if index == 0 {
                    self.line.message = text_of(&value).map(|text| self.line.keep(text));
                }
            }
        }
        if let Some(otlp) = otlp_metadata(record.source) {
            if let Some([0xc4, 16, id @ ..]) = paths::member(otlp, b"trace_id") {
                self.line.note_trace_id(format!("{:032x}", u128::from_be_bytes(id.try_into().ok()?)).as_bytes(), true);
            }
            self.read_map(otlp, &[], Level { only_levels: true, ..Level::inner(0) })?;
        }
        self.line.read_as_http();
        self.line.number_places();
        Some(())
    }

    fn read_map(&mut self, map: &[u8], key_offsets: &[u16], level: Level) -> Option<()> {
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
        let (is_in_data, start) = (self.line.is_in_data, self.line.tokens.len());
        for index in first..first + head.length {
            let member = self.members[index];
            let piece = *self.vocabulary.classify(&map[member.name as usize..], member.name(map).len());
            self.line.is_in_data = is_in_data || piece.flags & (MESSAGE | OWN_LEVEL) == 0;
            let first_token = self.line.tokens.len();
            self.read_member(member.name(map), piece, &map[member.value as usize..member.end as usize], level)?;
            self.line.hide_since(first_token, member.name(map));
        }
        self.members.truncate(first);
        self.line.is_in_data = is_in_data;
        if level.depth >= TAIL_DEPTH {
            self.line.mark_tail(start, 0);
        }
        Some(())
    }

    fn read_member(&mut self, name: &[u8], mut piece: Piece, item: &[u8], level: Level) -> Option<()> {
        let kind = walk::head(item, 0).ok()?.kind;
        if level.depth >= DATA_DEPTH {
            piece.flags &= !LEVEL_KEYS;
        }
        let (flags, depth) = (piece.flags, level.depth);
        let line = &mut self.line;
        let is_outer = flags & OUTER_SOURCE != 0 && depth <= 1 && !(kind == Kind::Map && name == b"source");
        if flags & SUMMARY != 0 && kind == Kind::Map {
            return None;
        } else if flags & SOURCE != 0 || is_outer {
            line.source = self.last_source.hash(item, line.source);
            return Some(());
        }
        if flags & TRACE_KEY != 0
            && let Some(trace_id) = text_of(item)
        {
            line.note_trace_id(trace_id, true);
        }
        if level.only_levels && flags & LEVEL_KEYS == 0 {
            let inner = Level { only_levels: true, ..Level::inner(depth + 1) };
            return if kind == Kind::Map && depth < 2 { self.read_map(item, &[], inner) } else { Some(()) };
        }
        let is_message = depth == 0 && flags & MESSAGE != 0 && line.message.is_none_or(Span::is_empty);
        let message = if is_message { text_of(item) } else { None };
        line.is_trouble |= flags & TROUBLE != 0 && !matches!(item, [0xc0 | 0xa0 | 0xc2 | 0]);
        if piece.is_respelled || piece.class >= Class::Number {
            piece.spelling = hash(name);
        }
        piece.class = Class::Literal;
        let name = line.keep(name);
        let text = if message.is_some() { Span::default() } else { name };
        line.tokens.push(Token { piece, text, before: b'{', is_key: true, ..Token::default() });
        let first = line.tokens.len();
        if let Some(text) = message {
            line.message = Some(line.keep(text));
            if text.starts_with(b"{\"") {
                let (mut json, top) =
                    (std::mem::take(&mut self.json), Level { is_top: true, ..Level::inner(JSON_DEPTH) });
                json.clear();
                let read = put_json(&mut json, text, MAX_DEPTH).ok().map(|()| self.read_map(&json, &[], top));
                self.json = json;
                if let Some(read) = read {
                    return read;
                }
            }
        }
        if flags & IGNORED == 0 || matches!(kind, Kind::Array | Kind::Map) {
            self.read_value(item, name, message.is_none(), depth + 1)?;
            if level.is_top {
                self.line.mark_tail(first, HEAD_WORDS);
            }
        }
        Some(())
    }

    fn read_value(&mut self, value: &[u8], name: Span, has_key: bool, depth: usize) -> Option<()> {
        let head = walk::head(value, 0).ok().filter(|_| depth <= MAX_DEPTH && self.line.tokens.len() <= MAX_TOKENS)?;
        match head.kind {
            Kind::Ext => Some(()),
            Kind::Map => self.read_map(value, &[], Level::inner(depth)),
            Kind::Array => {
                let mut at = head.start;
                (0..head.length).try_for_each(|index| {
                    let end = walk::skip(value, at).ok()?;
                    self.read_value(
                        &value[std::mem::replace(&mut at, end)..end],
                        name,
                        has_key && index == 0,
                        depth + 1,
                    )
                })
            }
            Kind::Str | Kind::Bin => self.read_text(text_of(value)?, name, has_key),
            _ => self.read_text(spell(value, &mut [0; 330])?, name, has_key),
        }
    }

    fn read_text(&mut self, text: &[u8], name: Span, has_key: bool) -> Option<()> {
        let mut texts = std::mem::take(&mut self.line.texts);
        let base = texts.len();
        if text.is_ascii() {
            texts.extend_from_slice(text);
        } else {
            scan::put_spaced(&mut texts, text);
        }
        let end = texts.len();
        texts.extend_from_slice(&[0; PADDING]);
        let read = self.scan(&texts, base, name, has_key);
        texts.truncate(end);
        self.line.texts = texts;
        read
    }

    /// The text is from `base` on, and is followed by the padding.
    fn scan(&mut self, texts: &[u8], base: usize, name: Span, has_key: bool) -> Option<()> {
        let (line, vocabulary) = (&mut self.line, &mut self.vocabulary);
        let (text, first) = (&texts[base..], line.tokens.len());
        let mut at = 0;
        let (mut before, mut is_linked) = (if has_key { b'"' } else { 0 }, has_key);
        // While in a stack frame: the first byte of the line end that began it.
        let mut frame = if scan::is_frame(text) { b'\n' } else { 0 };
        // Where the tokens of this line begin, unless it is the text's first.
        let mut later_line = MAX_TOKENS;
        while at < text.len() - PADDING {
            let (end, counts) = scan::piece_end(text, at);
            if end > at {
                let count = line.tokens.len();
                if count > MAX_TOKENS {
                    return None;
                }
                // It is filled in its place, because copying a token that was just changed stalls the processor.
                line.tokens.push(Token { text: Span::new(base + at, base + end), before, ..Token::default() });
                let (token, ahead) = (&mut line.tokens[count], &text[at..]);
                let (piece, rest) = ahead.split_at(end - at);
                at = end;
                if frame != 0 && token.keep_as_frame(piece) {
                    line.has_frames = true;
                } else {
                    match vocabulary.number_class(ahead, piece.len(), counts) {
                        Some(class) => token.piece.class = class,
                        None => token.piece = *vocabulary.classify(ahead, piece.len()),
                    }
                    if before == b'"' && token.piece.flags == 0 && scan::is_user_agent(piece) {
                        (token.piece.class, token.is_id) = (Class::Number, true);
                        at = scan::user_agent_end(text, end);
                    } else {
                        token.label = name;
                        judge_last(vocabulary, line, &Place { texts, piece, rest, is_linked, index: count - first });
                    }
                }
                (before, is_linked) = (b' ', true);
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
                (frame, is_linked) = (if scan::is_frame(&text[at..]) { byte } else { 0 }, false);
                if frame != 0 {
                    // Go names a function above its frame.
                    let tokens = line.tokens.iter_mut().skip(later_line);
                    for token in tokens.filter(|token| matches!(token.piece.class, Class::Word | Class::Name)) {
                        token.piece.class = Class::Literal;
                    }
                }
                later_line = line.tokens.len();
            } else if delimiter > b' ' && (!is_escape || delimiter == b'"') {
                (before, is_linked) = (delimiter, is_linked && matches!(delimiter, b'=' | b':' | b'"' | b'\'' | b'('));
                frame = if byte == b'"' && frame == b'\\' { 0 } else { frame };
            }
            at += usize::from(text[at] == b' ');
        }
        Some(())
    }
}
