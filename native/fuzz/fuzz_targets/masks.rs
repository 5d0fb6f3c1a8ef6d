#![no_main]

use std::sync::LazyLock;

use sidecar_kernel::masks::{Masks, Scratch};
use sidecar_kernel::times::{field_time, rfc3339};
use sidecar_kernel::types::MaskSpec;
use sidecar_kernel::walk::{packed, put_text};

static MASKS: LazyLock<[Masks; 2]> = LazyLock::new(|| {
    let spec = MaskSpec {
        keep: Some(r"\bk\d*|".into()),
        pattern: Some("p.".into()),
        tokens: vec![("[0-9]{1,3}(?:[.][0-9]{1,3}){3}".into(), 0xfb), ("0x[0-9a-f]+|[0-9a-f]{8,}".into(), 0xf8)],
        numbers: true,
        case: false,
        words: vec!["the".into(), "ss".into()],
        punctuation: true,
        whitespace: true,
    };
    [false, true].map(|case| Masks::new(&MaskSpec { case, ..spec.clone() }).expect("a valid spec"))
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
