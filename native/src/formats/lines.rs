//! Lines of text, and lines of JSON.

use std::sync::Arc;

use bytes::Bytes;

use crate::records::chunk::{Builder, Chunk, Span};
use crate::types::{Bounds, OPAQUE, Origin};
use crate::values::json_text::put_json;
use crate::values::walk;

/// A record for each line, whose position is the line's index. Its source always ends with a newline.
pub fn read_lines(input: &Bytes, as_json: bool, tag: &[u8], bounds: &Bounds) -> Chunk {
    let (mut out, origin) = (Builder::reading(input), Arc::new(Origin::tagged(tag)));
    out.reserve(input.len() + input.len() / 8);
    let unended = input.last().is_some_and(|&last| last != b'\n').then_some(input.len());
    let mut next = 0;
    for (index, end) in memchr::memchr_iter(b'\n', input).chain(unended).enumerate() {
        let start = std::mem::replace(&mut next, end + 1);
        let line = &input[start..end];
        let blank = line.iter().all(|byte| matches!(byte, b' ' | b'\t' | b'\r'));
        let body = match (as_json, blank) {
            (true, true) => continue,
            (true, false) => out.try_write(|arena| put_json(arena, line, bounds.depth)).unwrap_or_default().0,
            (false, true) => Span::default(),
            (false, false) => out.write(|arena| {
                arena.extend_from_slice(b"\x81\xa3log");
                walk::put_text(arena, line.strip_suffix(b"\r").unwrap_or(line));
            }),
        };
        let source = if end < input.len() { Span::of_input(start..next) } else { out.concat(&[line, b"\n"]) };
        out.add(body, None, source, &origin, index as i64, if body.is_empty() { OPAQUE } else { 0 });
    }
    out.finish()
}
