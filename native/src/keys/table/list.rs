//! A doubly linked list whose links are inside the items of a column.

use super::paged::Paged;

/// The slot of no item.
pub const NONE: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub struct Links {
    pub older: u32,
    pub newer: u32,
}

pub const UNLINKED: Links = Links { older: NONE, newer: NONE };

pub trait Linked {
    fn links(&mut self) -> &mut Links;
}

pub struct List {
    oldest: u32,
    newest: u32,
}

impl Default for List {
    fn default() -> Self {
        Self { oldest: NONE, newest: NONE }
    }
}

impl List {
    pub fn oldest(&self) -> Option<u32> {
        (self.oldest != NONE).then_some(self.oldest)
    }

    /// Make two slots neighbours. NONE stands for an end of the list.
    #[inline(always)]
    fn join(&mut self, items: &mut Paged<impl Linked>, older: u32, newer: u32) {
        *(if older == NONE { &mut self.oldest } else { &mut items[older].links().newer }) = newer;
        *(if newer == NONE { &mut self.newest } else { &mut items[newer].links().older }) = older;
    }

    #[inline]
    pub fn push(&mut self, items: &mut Paged<impl Linked>, slot: u32) {
        self.join(items, self.newest, slot);
        self.join(items, slot, NONE);
    }

    #[inline]
    pub fn unlink(&mut self, items: &mut Paged<impl Linked>, slot: u32) {
        let Links { older, newer } = *items[slot].links();
        self.join(items, older, newer);
    }

    /// Tell the neighbours of an item that it is now in `slot`.
    pub fn moved(&mut self, items: &mut Paged<impl Linked>, slot: u32) {
        let Links { older, newer } = *items[slot].links();
        self.join(items, older, slot);
        self.join(items, slot, newer);
    }
}
