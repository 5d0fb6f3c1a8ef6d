#![no_main]

use std::sync::LazyLock;

use sidecar_kernel::text::masks::{Masks, Scratch};
use sidecar_kernel::types::{MaskSpec, Token};
use sidecar_kernel::values::times::{field_time, rfc3339};
use sidecar_kernel::values::walk::{packed, put_text};

static MASKS: LazyLock<[Masks; 2]> = LazyLock::new(|| {
    let token = |pattern: &str, mark, tail: Option<&str>| Token {
        pattern: pattern.into(),
        mark: vec![mark],
        tail: tail.map(Into::into),
        after: "[^0-9A-Za-z]".into(),
        before: "[^0-9A-Za-z]".into(),
    };
    let spec = MaskSpec {
        severity_fields: Vec::new(),
        remove: Some(r"\x1b\[[0-9;]*m".into()),
        keep: Some(r"\bk\d*|".into()),
        pattern: Some("p.".into()),
        tokens: vec![
            token("[0-9]{1,3}(?:[.][0-9]{1,3}){3}|::1", 0xfb, None),
            token("[0-9a-z]{8,}", 0xf8, Some("[0-9a-f]{7,}")),
        ],
        numbers: true,
        case: false,
        words: vec!["the".into(), "ss".into()],
        punctuation: true,
        whitespace: true,
    };
    [false, true].map(|case| Masks::new(&MaskSpec { case, ..spec.clone() }, 1 << 20, 1 << 20).expect("a valid spec"))
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut scratch = Scratch::default();
    assert!(MASKS[0].apply(data, &mut scratch).len() <= data.len());
    assert!(MASKS[1].apply(data, &mut scratch).len() <= data.len() * 3);
    for time_ns in [field_time(data), field_time(&packed(put_text, data))].into_iter().flatten() {
        if let Some(again) = field_time(&packed(put_text, &rfc3339(time_ns, true))) {
            assert_eq!(again.div_euclid(1_000_000), time_ns.div_euclid(1_000_000));
        }
    }
});
