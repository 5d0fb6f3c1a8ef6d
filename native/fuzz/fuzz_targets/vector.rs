#![no_main]

use bytes::Bytes;
use sidecar_kernel::bridge::flatten_vector;
use sidecar_kernel::formats::protobufs::read_vector;
use sidecar_kernel::types::OPAQUE;
use sidecar_kernel_fuzz::{BOUNDS, convert, exercise};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Ok(chunk) = read_vector(&Bytes::copy_from_slice(data), &BOUNDS) {
        exercise(&chunk);
        if chunk.records().all(|record| record.flags & OPAQUE == 0) {
            convert(|most| flatten_vector(&chunk, most));
        }
    }
});
