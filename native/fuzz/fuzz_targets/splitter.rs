#![no_main]

use sidecar_kernel::values::walk::{Splitter, skip};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&size, data)) = data.split_first() else { return };
    let size = usize::from(size) + 1;
    let (mut splitter, mut complete) = (Splitter::default(), 0);
    for (index, piece) in data.chunks(size).enumerate() {
        if let end @ 1.. = splitter.feed(piece) {
            complete = index * size + end;
        }
    }
    assert_eq!(Some(complete), std::iter::successors(Some(0), |&at| skip(data, at).ok()).last());
});
