//! OTLP's logs, to and from flat records. The flat names are those that Vector's `opentelemetry` source gives.

use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::values::{
    Members, Values, content, flattened, has_members, instant, integer, is_map, is_utf8, packed_instant, packed_text,
    within,
};
use crate::error::{Error, Result};
use crate::formats::protobufs::wire::{Field, Message, Parsed, put_field, put_message, put_varint_field};
use crate::records::chunk::Chunk;
use crate::types::Origin;
use crate::values::times::time_text;
use crate::values::walk;

/// Where a record's text, severity and ids are. `sidecar.kernel.conventions` fills it, and describes each part.
#[derive(Default)]
pub struct Conventions {
    pub text: Vec<Name>,
    pub level: Vec<Name>,
    pub otlp_severity_number: Vec<Name>,
    pub severity_scales: Vec<(Vec<Name>, Scale)>,
    pub trace_id: Vec<Name>,
    pub span_id: Vec<Name>,
}

/// The severity number of each level, which is in lower case or in decimal.
type Scale = HashMap<Vec<u8>, u32>;

/// A field's name and, if it has a dot, the map and the name that it also stands for.
pub struct Name {
    key: String,
    nested: Option<(String, Box<Name>)>,
}

impl From<&str> for Name {
    fn from(key: &str) -> Self {
        let nested = key.split_once('.').map(|(outer, inner)| (outer.into(), Box::new(inner.into())));
        Self { key: key.into(), nested }
    }
}

/// The attribute for a field under `kubernetes`. A map's members follow a closing dot.
fn kubernetes_name(name: &[u8]) -> Option<&'static [u8]> {
    Some(match name {
        b"namespace_name" | b"pod_namespace" => b"k8s.namespace.name",
        b"pod_name" => b"k8s.pod.name",
        b"pod_id" | b"pod_uid" => b"k8s.pod.uid",
        b"pod_ip" => b"k8s.pod.ip",
        b"container_name" => b"k8s.container.name",
        b"host" | b"pod_node_name" => b"k8s.node.name",
        b"docker_id" | b"container_id" => b"container.id",
        b"container_image" => b"container.image.name",
        b"labels" | b"pod_labels" => b"k8s.pod.label.",
        b"annotations" | b"pod_annotations" => b"k8s.pod.annotation.",
        b"namespace_labels" => b"k8s.namespace.label.",
        b"node_labels" => b"k8s.node.label.",
        _ => return None,
    })
}

struct Otlp;

impl Values for Otlp {
    const FLAG: u8 = 2;
    const WHOLE: u8 = 3;
    const REAL: u8 = 4;
    const ARRAY: u8 = 5;
    const MAP: u8 = 6;
    const BINARY: u8 = 7;
    const NULL: &[u8] = &[];

    /// Most receivers refuse a whole request for one string that is not UTF-8.
    fn put_text(out: &mut Vec<u8>, text: &[u8]) {
        put_field(out, if is_utf8(text) { 1 } else { Self::BINARY }, text);
    }

    fn put_time(out: &mut Vec<u8>, moment: (i64, i64)) {
        put_field(out, 1, &time_text(moment));
    }
}

type Fields = Vec<(&'static str, Vec<u8>)>;

fn schema_url(message: &[u8]) -> Result<Option<Vec<u8>>> {
    let (mut fields, mut url) = (Message::root(message), &[][..]);
    while let Some((later, _)) = fields.next_of(3).map_err(|_| Error::BadMessage)? {
        url = later;
    }
    Ok((!url.is_empty()).then(|| packed_text(url)))
}

fn shared_fields(origin: &Origin) -> Result<Fields> {
    let (mut context, scope_url) = (Members::of(&origin.context)?, schema_url(&origin.subgroup)?);
    let (resource, mut scope) = (context.take_map("resource"), Members::of(context.take_map("scope"))?);
    if let Some(url) = &scope_url {
        scope.push(b"schema_url", url);
    }
    let found = [
        ("resources", has_members(resource).then(|| resource.to_vec())),
        ("scope", (!scope.0.is_empty()).then(|| scope.packed())),
        ("resource_schema_url", schema_url(&origin.group)?),
    ];
    Ok(found.into_iter().filter_map(|(name, value)| Some((name, value?))).collect())
}

/// The fields of a log that rules do not see.
fn hidden_fields(source: &[u8]) -> Parsed<Fields> {
    let mut log = Message::root(source).single(2)?.unwrap_or(Message::root(&[]));
    let (mut flags, mut dropped, mut observed_ns) = (0, 0, 0);
    while let Some(field) = log.field()? {
        match field {
            (7, Field::Varint(count)) => dropped = count as u32,
            (8, Field::Fixed32(bits)) => flags = bits,
            (11, Field::Fixed64(time_ns)) => observed_ns = time_ns as i64,
            _ => {}
        }
    }
    let counts = [("flags", flags), ("dropped_attributes_count", dropped)].into_iter().filter(|(_, count)| *count != 0);
    let observed = (observed_ns > 0).then(|| ("observed_timestamp", packed_instant(observed_ns).to_vec()));
    Ok(counts.map(|(name, count)| (name, walk::packed(walk::put_int, count.into()))).chain(observed).collect())
}

/// The body gets the name that the next hop's own OTLP input would give it.
pub fn flatten_otlp(chunk: &Chunk, body_name: &[u8], max_bytes: usize) -> Result<Chunk> {
    let (mut origin, mut shared) = (None::<&Arc<Origin>>, Fields::new());
    flattened(chunk, max_bytes, |out, record| {
        if !origin.is_some_and(|origin| Arc::ptr_eq(origin, record.origin)) {
            (origin, shared) = (Some(record.origin), shared_fields(record.origin)?);
        }
        let hidden = hidden_fields(record.source).map_err(|_| Error::BadMessage)?;
        let mut found = Members::of(record.body)?;
        found.0.iter_mut().filter(|(name, _)| **name == *b"body").for_each(|(name, _)| *name = body_name.into());
        hidden.iter().chain(&shared).for_each(|(name, value)| found.push(name.as_bytes(), value));
        found.put(out);
        Ok(())
    })
}

fn text(value: &[u8]) -> Option<&[u8]> {
    content(value).filter(|text| !text.is_empty() && is_utf8(text))
}

fn between(range: RangeInclusive<u32>) -> impl Fn(&[u8]) -> Option<u32> {
    move |value| u32::try_from(integer(value)?).ok().filter(|whole| range.contains(whole))
}

fn id<const BYTES: usize>(value: &[u8]) -> Option<[u8; BYTES]> {
    let (digits, mut id) = (content(value).filter(|digits| digits.len() == 2 * BYTES)?, [0; BYTES]);
    for (index, &digit) in digits.iter().enumerate() {
        id[index / 2] = id[index / 2] << 4 | char::from(digit).to_digit(16)? as u8;
    }
    Some(id)
}

fn put_time_field(out: &mut Vec<u8>, number: u8, time_ns: i64) {
    out.push(number << 3 | 1);
    out.extend_from_slice(&time_ns.max(0).to_le_bytes());
}

/// What `read` makes of the first of these fields that it accepts, after the member's index unless it is nested.
fn find<'a, T>(
    found: &Members<'a>,
    names: &[Name],
    read: &impl Fn(&'a [u8]) -> Option<T>,
) -> Option<(Option<usize>, T)> {
    for name in names {
        for (index, (each, value)) in found.0.iter().enumerate() {
            if **each == *name.key.as_bytes()
                && let Some(result) = read(value)
            {
                return Some((Some(index), result));
            }
            if let Some((outer, inner)) = &name.nested
                && **each == *outer.as_bytes()
                && let Some((_, result)) = find(&Members::of(value).ok()?, std::slice::from_ref(inner), read)
            {
                return Some((None, result));
            }
        }
    }
    None
}

/// As `Members::take`, but it also reads a nested field, which stays where it is.
fn pick<'a, T>(found: &mut Members<'a>, names: &[Name], read: impl Fn(&'a [u8]) -> Option<T>) -> Option<T> {
    let (index, result) = find(found, names, &read)?;
    if let Some(index) = index {
        found.0.remove(index);
    }
    Some(result)
}

fn on_scale(scale: &Scale, value: &[u8]) -> Option<u32> {
    let level = match integer(value) {
        Some(whole) => whole.to_string().into_bytes(),
        None => text(value)?.to_ascii_lowercase(),
    };
    scale.get(&level).copied()
}

fn severity(found: &Members, conventions: &Conventions) -> Option<u32> {
    let mut scales = conventions.severity_scales.iter();
    scales.find_map(|(names, scale)| Some(find(found, names, &|value| on_scale(scale, value))?.1))
}

/// Text comes before any other value, since `log` may be empty, or a map about the logger, beside a `message`.
fn body<'a>(found: &mut Members<'a>, names: &[Name]) -> Option<&'a [u8]> {
    let text = pick(found, names, |value| content(value).is_some_and(|text| !text.is_empty()).then_some(value));
    text.or_else(|| pick(found, names, Some))
}

fn put_log<'a>(
    out: &mut Vec<u8>,
    mut found: Members<'a>,
    time_ns: i64,
    tag: Option<&'a [u8]>,
    conventions: &Conventions,
) -> Result<()> {
    put_time_field(out, 1, time_ns);
    let number = pick(&mut found, &conventions.otlp_severity_number, between(1..=24));
    if let Some(number) = number.or_else(|| severity(&found, conventions)) {
        put_varint_field(out, 2, number.into());
    }
    if let Some(level) = pick(&mut found, &conventions.level, text) {
        put_field(out, 3, level);
    }
    if let Some(trace_id) = pick(&mut found, &conventions.trace_id, id::<16>) {
        put_field(out, 9, &trace_id);
        if let Some(flags) = found.take(&["trace_flags", "flags"], between(0..=u32::MAX)) {
            out.push(8 << 3 | 5);
            out.extend_from_slice(&flags.to_le_bytes());
        }
    }
    if let Some(span_id) = pick(&mut found, &conventions.span_id, id::<8>) {
        put_field(out, 10, &span_id);
    }
    if let Some(observed_ns) = found.take(&["observed_timestamp"], |value| instant(value).filter(|&ns| ns > 0)) {
        put_time_field(out, 11, observed_ns);
    }
    if let Some(dropped @ 1..) = found.take(&["dropped_attributes_count"], between(0..=u32::MAX)) {
        put_varint_field(out, 7, dropped.into());
    }

    let (body, nested) = (body(&mut found, &conventions.text), found.take_map("attributes"));
    let mut attributes = Members::of(nested)?;
    if let Some(body) = body {
        put_message(out, 5, |out| Otlp::put_value(out, body))?;
        let names: HashSet<&[u8]> = attributes.0.iter().map(|(name, _)| &name[..]).collect();
        if found.0.iter().any(|(name, _)| names.contains(&name[..])) {
            found.push(b"attributes", nested);
        } else {
            found.0.splice(0..0, attributes.0);
        }
        attributes = found;
    } else {
        if let summary @ [_, ..] = found.take_map("dedup") {
            attributes.push(b"dedup", summary);
        }
        if !found.0.is_empty() {
            put_message(out, 5, |out| put_message(out, Otlp::MAP, |out| Otlp::put_pairs(out, 1, &found)))?;
        }
    }
    if let Some(tag) = tag {
        attributes.add(b"fluent.tag", tag);
    }
    Otlp::put_pairs(out, 6, &attributes)
}

fn put_resource(out: &mut Vec<u8>, resources: &[u8], kubernetes: &[u8]) -> Result<()> {
    let mut found = Members::of(resources)?;
    let mut taken: HashSet<_> = found.0.iter().map(|(name, _)| name.clone()).collect();
    for (name, value) in Members::of(kubernetes)?.0 {
        match kubernetes_name(&name).filter(|&known| !taken.contains(known) && known.ends_with(b".") == is_map(value)) {
            None => found.0.push(([b"kubernetes.", &name[..]].concat().into(), value)),
            Some(known @ [.., b'.']) => {
                let labels = Members::of(value)?.0.into_iter();
                found.0.extend(labels.map(|(label, item)| ([known, &label].concat().into(), item)));
            }
            Some(known) => {
                found.push(known, value);
                taken.insert(known.into());
            }
        }
    }
    Otlp::put_pairs(out, 1, &found)
}

fn put_if_any(out: &mut Vec<u8>, number: u8, text: &[u8]) {
    if !text.is_empty() {
        put_field(out, number, text);
    }
}

fn put_scope_logs(out: &mut Vec<u8>, scope: &[u8], logs: &[u8]) -> Result<()> {
    let mut found = Members::of(scope)?;
    let [name, version, url] =
        ["name", "version", "schema_url"].map(|name| found.take(&[name], text).unwrap_or_default());
    let mut attributes = Members::of(found.take_map("attributes"))?;
    attributes.0.extend(found.0);
    put_message(out, 1, |out| {
        put_if_any(out, 1, name);
        put_if_any(out, 2, version);
        Otlp::put_pairs(out, 3, &attributes)
    })?;
    out.extend_from_slice(logs);
    put_if_any(out, 3, url);
    Ok(())
}

/// An export, in which the records of one resource and scope are together, in their order.
pub fn write_otlp(chunk: &Chunk, now_ns: i64, max_bytes: usize, conventions: &Conventions) -> Result<Vec<u8>> {
    let (mut groups, mut places, mut size_bytes) = (Vec::new(), HashMap::default(), 0);
    for record in chunk.records() {
        let mut found = Members::of(record.body)?;
        let [resources, kubernetes, scope] = ["resources", "kubernetes", "scope"].map(|name| found.take_map(name));
        let key = [resources, kubernetes, scope, found.take(&["resource_schema_url"], text).unwrap_or_default()];
        let place = *places.entry(key).or_insert_with(|| {
            groups.push((key, Vec::new()));
            groups.len() - 1
        });
        let tag = (!record.origin.tag.is_empty()).then(|| packed_text(&record.origin.tag));
        let logs = &mut groups[place].1;
        let before = logs.len();
        let time_ns = record.time_ns.unwrap_or(now_ns);
        put_message(logs, 2, |out| put_log(out, found, time_ns, tag.as_deref(), conventions))?;
        size_bytes = within(size_bytes + logs.len() - before, max_bytes)?;
    }
    let mut out = Vec::with_capacity(size_bytes);
    for ([resources, kubernetes, scope, url], logs) in groups {
        put_message(&mut out, 1, |out| {
            put_message(out, 1, |out| put_resource(out, resources, kubernetes))?;
            put_message(out, 2, |out| put_scope_logs(out, scope, &logs))?;
            put_if_any(out, 3, url);
            Ok(())
        })?;
        within(out.len(), max_bytes)?;
    }
    Ok(out)
}
