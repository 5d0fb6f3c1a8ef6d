#![no_main]

use bytes::Bytes;
use sidecar_kernel::bridge::flatten_otlp;
use sidecar_kernel::formats::protobufs::read_otlp;
use sidecar_kernel_fuzz::{BOUNDS, convert, exercise};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Ok(chunk) = read_otlp(&Bytes::copy_from_slice(data), b"", &BOUNDS) {
        exercise(&chunk);
        convert(|most| flatten_otlp(&chunk, b"log", most));
    }
});
