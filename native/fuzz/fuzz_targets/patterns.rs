#![no_main]

use sidecar_kernel::text::pattern::{Pattern, Piece};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (source, text) = data.split_at(data.len().min(12));
    let Ok(pattern) = Pattern::new(&String::from_utf8_lossy(source), 16 << 20) else { return };
    let mut pieces = Vec::new();
    pattern.cut(text, |(Piece::Gap(piece) | Piece::Match(piece) | Piece::Unsearched(piece))| pieces.push(piece));
    assert_eq!(pieces.concat(), text);
});
