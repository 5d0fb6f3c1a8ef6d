#![no_main]

use bytes::Bytes;
use sidecar_kernel::bridge::flatten_entries;
use sidecar_kernel::formats::entries::{pack_entries, read_entries};
use sidecar_kernel::types::Shape;
use sidecar_kernel_fuzz::{BOUNDS, convert, exercise};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok((chunk, _)) = read_entries(&Bytes::copy_from_slice(data), 0, None, b"a.b", &BOUNDS, true) else { return };
    exercise(&chunk);
    convert(|most| flatten_entries(&chunk, most));
    for shape in [Shape::Entries, Shape::Bare] {
        let mut packed = Vec::new();
        let count = pack_entries(&chunk, shape, |piece| packed.extend_from_slice(piece));
        let roomy = sidecar_kernel::types::Bounds { records: count, ..BOUNDS };
        let (again, _) = read_entries(&packed.into(), 0, None, b"a.b", &roomy, true).expect("its own output");
        assert!(again.records().map(|record| record.source).eq(chunk.records().map(|record| record.source)));
    }
});
