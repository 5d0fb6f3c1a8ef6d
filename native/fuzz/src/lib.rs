//! What the fuzz targets share.

use sidecar_kernel::bridge::{Conventions, write_entries, write_otlp, write_vector};
use sidecar_kernel::formats::entries::read_entries;
use sidecar_kernel::formats::protobufs::{read_otlp, read_vector};
use sidecar_kernel::keys::keyer::Keyer;
use sidecar_kernel::keys::table::Table;
use sidecar_kernel::records::chunk::Chunk;
use sidecar_kernel::types::{Bounds, KeySpec, OPAQUE, Step, TableSpec};
use sidecar_kernel::values::paths;
use sidecar_kernel::values::walk::{self, Kind};

/// Low enough for a fuzzer to reach.
pub const BOUNDS: Bounds = Bounds { size_bytes: 2048, records: 200, depth: 12, tag_bytes: 40 };

fn check_bodies(chunk: &Chunk, depth: usize) {
    for record in chunk.records().filter(|record| record.flags & OPAQUE == 0) {
        assert_eq!(walk::head(record.body, 0).map(|head| head.kind), Ok(Kind::Map));
        assert_eq!(walk::skip_within(record.body, 0, depth), Ok(record.body.len()));
    }
}

/// Check that each protocol's reader finds every one of these flat records in what its writer makes of them.
pub fn convert(flatten: impl Fn(usize) -> sidecar_kernel::error::Result<Chunk>) {
    const MOST: usize = 1 << 24;
    let (flat, roomy) = (flatten(MOST).expect("flat records"), Bounds { size_bytes: MOST, depth: 32, ..BOUNDS });
    let entries = write_entries(&flat, 0, MOST).expect("entries").into();
    let batch = write_vector(&flat, 0, MOST).expect("a batch").into();
    let names = || vec!["a".into(), "b.c".into()]; // short enough for a fuzzer to find
    let severity_scales = vec![(names(), [(b"1".to_vec(), 17)].into_iter().collect())];
    let conventions =
        Conventions { text: names(), level: names(), trace_id: names(), severity_scales, ..Conventions::default() };
    let export = write_otlp(&flat, 0, MOST, &conventions).expect("an export").into();
    assert_eq!(read_entries(&entries, 0, None, b"", &roomy, false).map(|(chunk, _)| chunk.len()), Ok(flat.len()));
    assert_eq!(read_vector(&batch, &roomy).map(|chunk| chunk.len()), Ok(flat.len()));
    assert_eq!(read_otlp(&export, b"", &roomy).map(|chunk| chunk.len()), Ok(flat.len()));
}

/// Check that what a reader accepted is whole maps, and that edits and a table keep it so and lose nothing.
pub fn exercise(chunk: &Chunk) {
    check_bodies(chunk, BOUNDS.depth);
    let path = [Step::Key(b"a".into()), Step::Key(b"b".into())];
    assert_eq!(chunk.split(&path[..1]).iter().map(|(_, part)| part.len()).sum::<usize>(), chunk.len());

    let (written, failed) = chunk.write(&path, &vec![Some([7]); chunk.len()]);
    // Only a value that is no map stands in the way. If an earlier repeat of its key took the write, it has not failed.
    let is_map = |value: &[u8]| walk::head(value, 0).is_ok_and(|head| head.kind == Kind::Map);
    let blocked = chunk
        .records()
        .filter(|record| record.body.is_empty() || paths::read(record, &path[..1]).is_some_and(|top| !is_map(&top)));
    let unread = written.among(&path, &[[7]]).iter().filter(|&&found| found == 0).count();
    assert!((failed..=blocked.count()).contains(&unread));
    let removed = written.remove(&path);
    assert!(!removed.present(&path).contains(&1));
    check_bodies(&removed, BOUNDS.depth);

    let (digests, _) = Keyer::new(KeySpec { ignore: vec![path.to_vec()], ..KeySpec::default() }, None).digest(chunk, 0);
    let spec = TableSpec {
        interval_ns: 1_000_000_000,
        record_clock: true,
        max_count: 5,
        count_path: Some(path.to_vec()),
        ..TableSpec::default()
    };
    let mut table = Table::new(spec);
    let (out, verdicts) = table.admit(&chunk.timed(&path[..1]).0, &digests, 0, 4096, &Default::default());
    let out = Chunk::merge(&[&out, &table.drain(usize::MAX, usize::MAX)]);
    const DROPPED: u8 = 1;
    assert_eq!(out.len(), verdicts.iter().filter(|&&verdict| verdict != DROPPED).count());
    assert_eq!(table.size_bytes(), 0);
    check_bodies(&out, BOUNDS.depth);
}
