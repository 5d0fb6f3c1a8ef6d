//! The `dedup` field of a summary.

use crate::values::times::rfc3339;
use crate::values::walk::{self, Kind};

pub const SUMMARY_BYTES: usize = 110;
const MOST_VALUE_BYTES: usize = 600;

#[derive(Default)]
pub struct Variable {
    pub label: Vec<u8>,
    pub examples: Vec<Vec<u8>>,
    pub more: bool,
}

impl Variable {
    fn write(&self, out: &mut Vec<u8>) {
        if !self.label.is_empty() {
            out.extend_from_slice(&self.label);
            out.extend_from_slice(b": ");
        }
        for example in self.examples.iter().map(Vec::as_slice).chain(self.more.then_some("…".as_bytes())) {
            out.extend_from_slice(example);
            out.push(b' ');
        }
        out.pop();
    }
}

pub struct Summary<'a> {
    pub count: usize,
    pub first_ns: i64,
    pub last_ns: i64,
    pub id: u64,
    pub saved_bytes: usize,
    pub variables: &'a [Variable],
}

impl Summary<'_> {
    pub fn packed(&self) -> Vec<u8> {
        let (mut out, values) = (Vec::with_capacity(SUMMARY_BYTES + MOST_VALUE_BYTES), self.values());
        walk::put_header(&mut out, Kind::Map, 5);
        walk::put_text(&mut out, b"count");
        walk::put_int(&mut out, self.count as i128);
        let (first, last) = (rfc3339(self.first_ns, true), rfc3339(self.last_ns, true));
        let id = format!("{:012x}", self.id >> 16);
        for text in [b"first", &first[..], b"last", &last, b"id", id.as_bytes(), b"values"] {
            walk::put_text(&mut out, text);
        }
        walk::put_header(&mut out, Kind::Array, values.len());
        values.iter().for_each(|value| walk::put_text(&mut out, value.as_bytes()));
        out
    }

    fn values(&self) -> Vec<String> {
        let mut room = self.saved_bytes.saturating_sub(SUMMARY_BYTES).min(MOST_VALUE_BYTES);
        let (mut listed, mut text) = (Vec::<String>::new(), Vec::with_capacity(MOST_VALUE_BYTES));
        for variable in self.variables.iter().filter(|each| each.examples.len() + usize::from(each.more) > 1) {
            text.clear();
            variable.write(&mut text);
            let decoded = String::from_utf8_lossy(&text);
            if text.len() + 3 <= room && !listed.iter().any(|each| *each == decoded) {
                room -= text.len() + 3;
                listed.push(decoded.into());
            }
        }
        listed
    }
}
