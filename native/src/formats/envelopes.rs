//! A record's envelope: what its protocol sent with it, apart from its body.

use crate::error::{Error, Result};
use crate::formats::protobufs::wire::{Field, Message, Parsed, set_length};
use crate::types::MAX_RECURSION;
use crate::values::walk;

/// Paths of protobuf field numbers, as a tree.
#[derive(Debug, Default)]
pub struct FieldPaths {
    ends_here: bool,
    below: Vec<(u32, FieldPaths)>,
}

impl FieldPaths {
    pub fn new(paths: &[Vec<u32>]) -> Self {
        let mut root = Self::default();
        for path in paths {
            // No message is read as deep as this, so the rest of a longer path cannot matter.
            let leaf = path.iter().take(MAX_RECURSION).fold(&mut root, |node, &number| {
                let index = node.below.iter().position(|(known, _)| *known == number).unwrap_or_else(|| {
                    node.below.push((number, Self::default()));
                    node.below.len() - 1
                });
                &mut node.below[index].1
            });
            leaf.ends_here = true;
        }
        root
    }

    /// Append a serialised protobuf without these fields.
    pub fn put_without(&self, out: &mut Vec<u8>, message: &[u8]) -> Result<()> {
        self.put_rest(out, Message::root(message)).map_err(|_| Error::BadMessage)
    }

    fn put_rest(&self, out: &mut Vec<u8>, mut message: Message) -> Parsed<()> {
        loop {
            let rest = message.unread();
            let Some((number, field)) = message.field()? else { return Ok(()) };
            let whole = &rest[..rest.len() - message.unread().len()];
            match (self.below.iter().find(|(known, _)| *known == number), field) {
                (Some((_, below)), _) if below.ends_here => {}
                (Some((_, below)), Field::Bytes(inner)) => {
                    let tag_bytes = whole.iter().take_while(|&&byte| byte >= 0x80).count() + 1;
                    out.extend_from_slice(&whole[..tag_bytes]);
                    out.push(0);
                    let start = out.len();
                    below.put_rest(out, message.inner(inner)?)?;
                    set_length(out, start);
                }
                _ => out.extend_from_slice(whole),
            }
        }
    }
}

pub enum Envelope {
    Entry,
    None,
    Without(FieldPaths),
}

impl Envelope {
    /// The envelope of a record's source. It may be built in `scratch`.
    #[inline]
    pub fn of<'a>(&self, source: &'a [u8], scratch: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        match self {
            Self::Entry => {
                let entry = walk::head(source, 0).ok().filter(|head| head.is_pair());
                Ok(&source[..entry.and_then(|entry| walk::skip(source, entry.start).ok()).unwrap_or(0)])
            }
            Self::None => Ok(&[]),
            Self::Without(paths) => {
                scratch.clear();
                paths.put_without(scratch, source)?;
                Ok(scratch)
            }
        }
    }
}
