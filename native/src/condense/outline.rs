//! Walks a record's fields in order of their names, and lists the keys and the texts that make up its line.

use std::io::Write;
use std::ops::Range;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::line::{HEAD_WORDS, Span, append};
use super::scan::{self, PADDING};
use super::trace_ids::{TraceId, trace_id_of};
use super::words::*;
use crate::formats::entries::entry_metadata;
use crate::types::{Path, Record, Step};
use crate::values::json_text::put_json;
use crate::values::paths;
use crate::values::walk::{self, Kind, Number};

const MAX_RECORD_BYTES: usize = 256 << 10;
const MAX_DEPTH: usize = 16;
const DATA_DEPTH: usize = 4;
const TAIL_DEPTH: usize = 5;
const JSON_DEPTH: usize = 2;

/// The tokens of a record depend on nothing but its parts and their texts. A number here is the index of a part.
#[derive(Clone, Copy)]
pub enum Part {
    Key {
        name: Span,
        flags: u32,
        is_message: bool,
    },
    /// One of the rule's `fields`.
    Field {
        name: Span,
    },
    /// The padding follows it.
    Text {
        text: Span,
        key: u32,
        has_key: bool,
        is_in_data: bool,
    },
    Hide {
        since: u32,
    },
    Tail {
        since: u32,
        head_words: u8,
    },
    /// The first field that has a trace id.
    TraceId,
}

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
    /// The start of its name, which mostly decides their order.
    prefix: u64,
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

/// One record at a time. It keeps its buffers for the next.
#[derive(Default)]
pub struct Outline {
    pub parts: Vec<Part>,
    /// Those of the parts, end to end.
    pub texts: Vec<u8>,
    pub source: u64,
    pub trace_id: Option<TraceId>,
    /// A field such as `error` is set.
    pub is_trouble: bool,
    message: Vec<u8>,
    has_message: bool,
    is_in_data: bool,
    members: Vec<Member>,
    json: Vec<u8>,
    last_source: LastSource,
}

/// What is the same for every field of a record.
pub struct Reader<'a> {
    pub outline: &'a mut Outline,
    pub vocabulary: &'a mut Vocabulary,
    /// The names of the fields that a later rule hides.
    pub hidden: &'a [Vec<u8>],
}

/// By default, Fluentd sends its lines as binary values.
#[inline(always)]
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

impl Outline {
    pub fn message(&self) -> Option<&[u8]> {
        self.has_message.then_some(&self.message)
    }

    fn set_message(&mut self, text: Option<&[u8]>) {
        self.has_message = text.is_some();
        self.message.clear();
        self.message.extend_from_slice(text.unwrap_or_default());
    }

    fn next_part(&self) -> u32 {
        self.parts.len() as u32
    }

    #[inline(always)]
    fn keep(&mut self, ahead: &[u8], length: usize) -> Span {
        append(&mut self.texts, ahead, length)
    }

    #[inline(never)]
    fn note_trace_id(&mut self, text: &[u8]) {
        if self.trace_id.is_none() {
            self.trace_id = trace_id_of(text, true);
            self.parts.extend(self.trace_id.map(|_| Part::TraceId));
        }
    }

    fn add_text(&mut self, text: &[u8], key: u32, has_key: bool) {
        let start = self.texts.len();
        if text.is_ascii() {
            self.texts.extend_from_slice(text);
        } else {
            scan::put_spaced(&mut self.texts, text);
        }
        let text = Span::new(start, self.texts.len());
        self.parts.push(Part::Text { text, key, has_key, is_in_data: self.is_in_data });
        self.texts.extend_from_slice(&[0; PADDING]);
    }
}

impl Reader<'_> {
    /// Returns None if the record is binary, huge or deeply nested, or is a summary already.
    pub fn read(&mut self, record: &Record, fields: &[Path]) -> Option<()> {
        if record.body.len() > MAX_RECORD_BYTES {
            return None;
        }
        let outline = &mut *self.outline;
        outline.parts.clear();
        outline.texts.clear();
        outline.members.clear();
        outline.message.clear();
        outline.source = xxh3_64_with_seed(&record.origin.context, xxh3_64(&record.origin.tag));
        (outline.trace_id, outline.is_trouble, outline.has_message, outline.is_in_data) = (None, false, false, false);
        let top = Level { depth: 0, only_levels: !fields.is_empty(), is_top: true };
        self.read_map(record.body, record.key_offsets, top)?;
        for (index, path) in fields.iter().enumerate() {
            let names = path.iter().filter_map(|step| if let Step::Key(name) = step { Some(name) } else { None });
            let name = names.clone().next_back().map_or(&[][..], Vec::as_slice);
            let (key, name) = (self.outline.next_part(), self.outline.keep(name, name.len()));
            self.outline.parts.push(Part::Field { name });
            if let Some(value) = paths::read(record, path) {
                self.read_value(&value, key, false, 1)?;
                names.for_each(|name| self.hide_since(key + 1, name));
                if index == 0 {
                    self.outline.set_message(text_of(&value));
                }
            }
        }
        if let Some(otlp) = otlp_metadata(record.source) {
            if let Some([0xc4, 16, id @ ..]) = paths::member(otlp, b"trace_id") {
                self.outline.note_trace_id(format!("{:032x}", u128::from_be_bytes(id.try_into().ok()?)).as_bytes());
            }
            self.read_map(otlp, &[], Level { only_levels: true, ..Level::inner(0) })?;
        }
        Some(())
    }

    #[inline(always)]
    fn hide_since(&mut self, since: u32, name: &[u8]) {
        let is_hidden = |part: &[u8]| self.hidden.iter().any(|each| each == part);
        if !self.hidden.is_empty() && name.split(|&byte| byte == b'.').any(is_hidden) {
            self.outline.parts.push(Part::Hide { since });
        }
    }

    /// Add the map's members to `members`, in order, and return their places there.
    #[inline(always)]
    fn list_members(&mut self, map: &[u8], key_offsets: &[u16]) -> Option<Range<usize>> {
        let head = walk::head(map, 0).ok().filter(|head| head.kind == Kind::Map)?;
        let members = &mut self.outline.members;
        let (first, mut at) = (members.len(), head.start);
        for index in 1..head.length + 1 {
            let key = walk::head(map, at).ok()?;
            let is_text = key.kind == Kind::Str && key.length > 0;
            let (name, value) = if is_text { (key.start, key.next()) } else { (at, walk::skip(map, at).ok()?) };
            at = match key_offsets.get(index) {
                Some(&next) => next.into(),
                None if index == key_offsets.len() => map.len(),
                None => walk::skip(map, value).ok()?,
            };
            let prefix = (prefix(&map[name..], value - name) >> 64) as u64;
            members.push(Member { prefix, name: name as u32, value: value as u32, end: at as u32 });
        }
        members[first..].sort_by(|a, b| a.prefix.cmp(&b.prefix).then_with(|| a.name(map).cmp(b.name(map))));
        Some(first..members.len())
    }

    fn read_map(&mut self, map: &[u8], key_offsets: &[u16], level: Level) -> Option<()> {
        let places = self.list_members(map, key_offsets)?;
        let (is_in_data, start) = (self.outline.is_in_data, self.outline.next_part());
        for place in places.clone() {
            let member = self.outline.members[place];
            let flags = self.vocabulary.classify(&map[member.name as usize..], member.name(map).len()).flags;
            self.outline.is_in_data = is_in_data || flags & (MESSAGE | OWN_LEVEL) == 0;
            let first = self.outline.next_part();
            self.read_member(map, member, flags, level)?;
            self.hide_since(first, member.name(map));
        }
        self.outline.members.truncate(places.start);
        self.outline.is_in_data = is_in_data;
        if level.depth >= TAIL_DEPTH {
            self.outline.parts.push(Part::Tail { since: start, head_words: 0 });
        }
        Some(())
    }

    #[inline(always)]
    fn read_member(&mut self, map: &[u8], member: Member, flags: u32, level: Level) -> Option<()> {
        let (name, item) = (member.name(map), &map[member.value as usize..member.end as usize]);
        let (kind, depth, outline) = (walk::head(item, 0).ok()?.kind, level.depth, &mut *self.outline);
        let flags = if depth >= DATA_DEPTH { flags & !LEVEL_KEYS } else { flags };
        let is_outer = flags & OUTER_SOURCE != 0 && depth <= 1 && !(kind == Kind::Map && name == b"source");
        if flags & SUMMARY != 0 && kind == Kind::Map {
            return None;
        } else if flags & SOURCE != 0 || is_outer {
            outline.source = outline.last_source.hash(item, outline.source);
            return Some(());
        }
        if flags & TRACE_KEY != 0
            && let Some(trace_id) = text_of(item)
        {
            outline.note_trace_id(trace_id);
        }
        if level.only_levels && flags & LEVEL_KEYS == 0 {
            let inner = Level { only_levels: true, ..Level::inner(depth + 1) };
            return if kind == Kind::Map && depth < 2 { self.read_map(item, &[], inner) } else { Some(()) };
        }
        let is_message = depth == 0 && flags & MESSAGE != 0 && outline.message.is_empty();
        let message = if is_message { text_of(item) } else { None };
        outline.is_trouble |= flags & TROUBLE != 0 && !matches!(item, [0xc0 | 0xa0 | 0xc2 | 0]);
        let (key, name) = (outline.next_part(), outline.keep(&map[member.name as usize..], name.len()));
        outline.parts.push(Part::Key { name, flags, is_message: message.is_some() });
        if let Some(text) = message {
            outline.set_message(message);
            if text.starts_with(b"{\"") {
                let (mut json, top) =
                    (std::mem::take(&mut outline.json), Level { is_top: true, ..Level::inner(JSON_DEPTH) });
                json.clear();
                let read = put_json(&mut json, text, MAX_DEPTH).ok().map(|()| self.read_map(&json, &[], top));
                self.outline.json = json;
                if let Some(read) = read {
                    return read;
                }
            }
        }
        if flags & IGNORED == 0 || matches!(kind, Kind::Array | Kind::Map) {
            self.read_value(item, key, message.is_none(), depth + 1)?;
            if level.is_top {
                self.outline.parts.push(Part::Tail { since: key + 1, head_words: HEAD_WORDS });
            }
        }
        Some(())
    }

    fn read_value(&mut self, value: &[u8], key: u32, has_key: bool, depth: usize) -> Option<()> {
        let head = walk::head(value, 0).ok().filter(|_| depth <= MAX_DEPTH)?;
        match head.kind {
            Kind::Ext => {}
            Kind::Map => self.read_map(value, &[], Level::inner(depth))?,
            Kind::Array => {
                let mut at = head.start;
                for index in 0..head.length {
                    let end = walk::skip(value, at).ok()?;
                    self.read_value(&value[at..end], key, has_key && index == 0, depth + 1)?;
                    at = end;
                }
            }
            Kind::Str | Kind::Bin => self.outline.add_text(text_of(value)?, key, has_key),
            _ => self.outline.add_text(spell(value, &mut [0; 330])?, key, has_key),
        }
        Some(())
    }
}
