//! The canonical encoding by which keys are compared. It must not change: stored and shared digests depend on it.

use crate::text::masks::{Masks, Scratch};
use crate::types::{MAX_RECURSION, Path, Step};
use crate::values::walk::{self, Kind, Number};

pub const ABSENT: u8 = b'a';
pub const NULL: u8 = b'n';
/// The prefix for a value that is not valid msgpack. Such a value equals only the same bytes.
const UNREADABLE: u8 = b'!';

#[inline]
pub fn put_sized(out: &mut Vec<u8>, mark: u8, raw: &[u8]) {
    let [a, b, c, d] = (raw.len() as u32).to_le_bytes();
    out.extend_from_slice(&[mark, a, b, c, d]);
    out.extend_from_slice(raw);
}

fn put_number(out: &mut Vec<u8>, amount: Number) {
    const WHOLE: std::ops::Range<f64> = i64::MIN as f64..u64::MAX as f64;
    match amount {
        Number::Int(whole) => {
            out.push(b'i');
            out.extend_from_slice(&whole.to_le_bytes());
        }
        Number::Float(amount) if WHOLE.contains(&amount) && amount.fract() == 0.0 => {
            put_number(out, Number::Int(amount as i128));
        }
        Number::Float(amount) if amount.is_nan() => out.push(b'?'),
        Number::Float(amount) => {
            out.push(b'd');
            out.extend_from_slice(&amount.to_le_bytes());
        }
    }
}

/// The masks for the value that `data` starts with, in a field of this name.
#[inline]
pub fn masks_of_field<'m>(masks: Option<&'m Masks>, name: Option<&[u8]>, data: &[u8]) -> Option<&'m Masks> {
    masks.filter(|masks| !name.zip(walk::text(data)).is_some_and(|(name, text)| masks.is_severity(name, text)))
}

/// Paths to leave out, as a tree.
#[derive(Debug, Default)]
pub struct Ignore {
    ends_here: bool,
    /// The length of the shortest flat key that the paths could find in this map, if they could find any.
    shortest_flat: Option<usize>,
    below: Vec<(Step, Ignore)>,
}

pub static NOTHING: Ignore = Ignore { ends_here: false, shortest_flat: None, below: Vec::new() };

impl Ignore {
    pub fn new(paths: &[Path]) -> Self {
        let mut root = Self::default();
        for path in paths.iter().filter(|path| path.len() <= MAX_RECURSION) {
            let leaf = path.iter().enumerate().fold(&mut root, |node, (at, step)| {
                if let [Step::Key(first), Step::Key(second), ..] = &path[at..] {
                    node.shortest_flat = node.shortest_flat.into_iter().chain([first.len() + 1 + second.len()]).min();
                }
                let index = node.below.iter().position(|(known, _)| known == step).unwrap_or_else(|| {
                    node.below.push((step.clone(), Self::default()));
                    node.below.len() - 1
                });
                &mut node.below[index].1
            });
            leaf.ends_here = true;
        }
        root
    }

    /// Whether this key may be a flat spelling of several steps.
    #[inline]
    fn may_be_flat(&self, key: &[u8]) -> bool {
        let starts = |name: &[u8]| key.get(name.len()) == Some(&b'.') && key.starts_with(name);
        self.below.iter().any(|(step, _)| matches!(step, Step::Key(name) if starts(name)))
    }

    #[inline]
    fn under(&self, wanted: impl Fn(&Step) -> bool) -> &Self {
        self.below.iter().find(|(step, _)| wanted(step)).map_or(&NOTHING, |(_, node)| node)
    }
}

/// Where one member of a map lies in the output.
#[derive(Clone, Copy)]
struct Member {
    /// The first bytes of its key, which nearly always decide the order.
    rank: u64,
    start: usize,
    value: usize,
    end: usize,
}

/// Writes canonical forms, reusing its buffers.
#[derive(Default)]
pub struct Canonicalizer {
    pub out: Vec<u8>,
    /// It has met a key that may be a flat spelling of a path to leave out.
    pub met_flat_key: bool,
    members: Vec<Member>,
    masking: Scratch,
}

impl Canonicalizer {
    pub fn encode(&mut self, value: &[u8]) -> &[u8] {
        self.out.clear();
        self.put(value, &NOTHING, None);
        &self.out
    }

    /// Encode equal values alike: widths and key order are ignored, 1 equals 1.0, and a repeated key's last use wins.
    #[inline]
    pub fn put(&mut self, value: &[u8], ignore: &Ignore, masks: Option<&Masks>) {
        let start = self.out.len();
        if self.put_at(value, 0, ignore, masks, MAX_RECURSION).is_none() {
            self.members.clear();
            self.out.truncate(start);
            put_sized(&mut self.out, UNREADABLE, value);
        }
    }

    /// Returns where the value ends.
    #[inline(always)]
    fn put_at(&mut self, data: &[u8], at: usize, ignore: &Ignore, masks: Option<&Masks>, room: usize) -> Option<usize> {
        let head = walk::head(data, at).ok()?;
        let (out, payload) = (&mut self.out, &data[head.start..head.next()]);
        match head.kind {
            Kind::Str => put_sized(out, b's', masks.map_or(payload, |masks| masks.apply(payload, &mut self.masking))),
            Kind::Nil => out.push(NULL),
            Kind::Bool => out.push(if data[at] == 0xc3 { b't' } else { b'f' }),
            Kind::Int | Kind::Float => put_number(out, walk::number(&data[at..])?),
            Kind::Bin => put_sized(out, b'b', payload),
            Kind::Ext => put_sized(out, b'e', payload),
            Kind::Array => return self.put_array(data, head, ignore, masks, room.checked_sub(1)?),
            Kind::Map => return self.put_map(data, head, ignore, masks, room.checked_sub(1)?),
        }
        Some(head.next())
    }

    fn put_array(
        &mut self,
        data: &[u8],
        head: walk::Head,
        ignore: &Ignore,
        masks: Option<&Masks>,
        room: usize,
    ) -> Option<usize> {
        let mut at = head.start;
        self.out.push(b'[');
        for index in 0..head.length {
            let below = ignore.under(|step| *step == Step::Index(index));
            at = if below.ends_here {
                self.out.push(ABSENT);
                walk::skip(data, at).ok()?
            } else {
                self.put_at(data, at, below, masks, room)?
            };
        }
        self.out.push(b']');
        Some(at)
    }

    fn put_map(
        &mut self,
        data: &[u8],
        head: walk::Head,
        ignore: &Ignore,
        masks: Option<&Masks>,
        room: usize,
    ) -> Option<usize> {
        let (mut at, first) = (head.start, self.members.len());
        self.out.push(b'{');
        for _ in 0..head.length {
            let name = if ignore.below.is_empty() && masks.is_none() { None } else { walk::text(&data[at..]) };
            let below = ignore.under(|step| matches!(step, Step::Key(key) if name == Some(key)));
            if let Some((name, shortest)) = name.zip(ignore.shortest_flat) {
                self.met_flat_key |= name.len() >= shortest && ignore.may_be_flat(name);
            }
            if below.ends_here {
                at = walk::skip(data, walk::skip(data, at).ok()?).ok()?;
                continue;
            }
            let start = self.out.len();
            at = self.put_at(data, at, &NOTHING, None, room)?;
            let value = self.out.len();
            at = self.put_at(data, at, below, masks_of_field(masks, name, &data[at..]), room)?;
            let key = &self.out[start..value];
            let rank = key
                .first_chunk()
                .map_or_else(|| walk::big_endian(key) << (64 - 8 * key.len()), |&bytes| u64::from_be_bytes(bytes));
            self.members.push(Member { rank, start, value, end: self.out.len() });
        }
        self.sort_members(first);
        self.out.push(b'}');
        Some(at)
    }

    /// Sort the members from `first` onwards by key, in place at the end of the output, and pop them off the list.
    fn sort_members(&mut self, first: usize) {
        let (out, members) = (&mut self.out, &mut self.members[first..]);
        let order = |out: &[u8], a: &Member, b: &Member| {
            a.rank.cmp(&b.rank).then_with(|| out[a.start..a.value].cmp(&out[b.start..b.value]))
        };
        if !members.is_sorted_by(|a, b| order(out, a, b).is_lt()) {
            let unsorted = members[0].start..out.len();
            members.sort_by(|a, b| order(out, a, b));
            for (index, member) in members.iter().enumerate() {
                if members.get(index + 1).is_none_or(|next| order(out, member, next).is_ne()) {
                    out.extend_from_within(member.start..member.end);
                }
            }
            out.drain(unsorted);
        }
        self.members.truncate(first);
    }
}
