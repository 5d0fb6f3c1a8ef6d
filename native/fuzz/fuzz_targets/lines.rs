#![no_main]

use bytes::Bytes;
use sidecar_kernel::formats::lines::read_lines;
use sidecar_kernel_fuzz::{BOUNDS, exercise};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    for as_json in [true, false] {
        exercise(&read_lines(&Bytes::copy_from_slice(data), as_json, b"", &BOUNDS));
    }
});
