#![no_main]

use sidecar_kernel::formats::entries::read_messages;
use sidecar_kernel::values::walk::skip;
use sidecar_kernel_fuzz::{BOUNDS, exercise};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (chunk, end) = read_messages(data, 0, &BOUNDS);
    assert_eq!((0..chunk.len()).try_fold(0, |at, _| skip(data, at)), Ok(end));
    exercise(&chunk);
});
