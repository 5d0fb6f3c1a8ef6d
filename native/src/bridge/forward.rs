//! Fluent's entries, to and from flat records.

use super::values::{Members, content, flattened, has_members, integer, packed_instant, packed_text, within};
use crate::error::Result;
use crate::formats::entries::{entry_metadata, event_time};
use crate::formats::protobufs::hex;
use crate::records::chunk::Chunk;
use crate::types::Record;
use crate::values::times::{moment, time_text};
use crate::values::walk::{self, Kind};

/// What Fluent Bit keeps of an OTLP log under `otlp` in an entry's metadata.
const FROM_OTLP: [&str; 9] = [
    "attributes",
    "severity_text",
    "severity_number",
    "trace_id",
    "span_id",
    "trace_flags",
    "observed_timestamp",
    "dropped_attributes_count",
    "event_name",
];

fn converted(name: &str, value: &[u8]) -> Vec<u8> {
    let time_ns = integer(value).and_then(|whole| i64::try_from(whole).ok()).filter(|&time_ns| time_ns >= 0);
    match (name, walk::payload(value, Kind::Bin), time_ns) {
        ("trace_id" | "span_id", Some(id), _) => packed_text(&hex(id)),
        ("observed_timestamp", _, Some(time_ns)) => packed_instant(time_ns).to_vec(),
        _ => value.to_vec(),
    }
}

fn put_fields(out: &mut Vec<u8>, record: Record, metadata: &[u8]) -> Result<()> {
    let (mut rest, mut group) = (Members::of(metadata)?, Members::of(&record.origin.context)?);
    let (mut otlp, mut resource) = (Members::of(rest.take_map("otlp"))?, Members::of(group.take_map("resource"))?);
    // In OTLP a zero means that the field is not set, and Fluent Bit writes `trace_flags` for every log.
    let known = FROM_OTLP.map(|name| {
        otlp.take(&[name], Some).filter(|value| integer(value) != Some(0)).map(|value| converted(name, value))
    });
    otlp.take(&["timestamp"], |value| {
        integer(value).filter(|&time_ns| time_ns == 0 || Some(time_ns) == record.time_ns.map(i128::from))
    });
    let shared = [("resources", resource.take_map("attributes")), ("scope", group.take_map("scope"))];
    let url = resource.take(&["schema_url"], content).filter(|url| !url.is_empty()).map(packed_text);
    rest.0.extend([otlp.0, group.0, resource.0].into_iter().flatten());
    let rest = (!rest.0.is_empty()).then(|| rest.packed());

    let mut found = Members::of(record.body)?;
    let known = FROM_OTLP.into_iter().zip(known.iter().map(Option::as_deref));
    let shared = shared.map(|(name, value)| (name, has_members(value).then_some(value)));
    for (name, value) in
        known.chain(shared).chain([("resource_schema_url", url.as_deref()), ("metadata", rest.as_deref())])
    {
        if let Some(value) = value {
            found.add(name.as_bytes(), value);
        }
    }
    found.put(out);
    Ok(())
}

/// Fluent Bit's metadata and groups become fields.
pub fn flatten_entries(chunk: &Chunk, max_bytes: usize) -> Result<Chunk> {
    flattened(chunk, max_bytes, |out, record| {
        let metadata = entry_metadata(record.source);
        if !record.origin.context.is_empty() || has_members(metadata) {
            return put_fields(out, record, metadata);
        }
        out.extend_from_slice(record.body);
        Ok(())
    })
}

/// `[time, record]` entries. A timestamp in a record becomes text, which is the only form that every receiver reads.
pub fn write_entries(chunk: &Chunk, now_ns: i64, max_bytes: usize) -> Result<Vec<u8>> {
    let mut out = Vec::new();
    for Record { body, time_ns, .. } in chunk.records() {
        out.push(0x92);
        out.extend_from_slice(&event_time(time_ns.or(Some(now_ns))));
        let (mut copied, mut at) = (0, 0);
        while at < body.len() {
            let head = walk::head(body, at)?;
            if head.kind == Kind::Ext
                && let Some(moment) = moment(&body[at..])
            {
                out.extend_from_slice(&body[copied..at]);
                walk::put_text(&mut out, &time_text(moment));
                copied = head.next();
            }
            at = head.next();
        }
        out.extend_from_slice(&body[copied..]);
        within(out.len(), max_bytes)?;
    }
    Ok(out)
}
