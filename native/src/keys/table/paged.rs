//! A vector in pages, so that growing never copies much and shrinking gives memory back.

use std::hint::black_box;
use std::ops::{Index, IndexMut};

use crate::records::memory::allocated;

/// A page often takes part of a freed chunk's memory, and a rest that is smaller than a page stays unused.
const PAGE: usize = 128;

/// The first page holds just the power of two that its items need. The others are taken whole.
pub struct Paged<T> {
    pages: Vec<Vec<T>>,
    len: u32,
}

impl<T> Default for Paged<T> {
    fn default() -> Self {
        Self { pages: Vec::new(), len: 0 }
    }
}

impl<T> Paged<T> {
    pub fn len(&self) -> u32 {
        self.len
    }

    #[inline]
    pub fn size_bytes(&self) -> usize {
        let Some(first) = self.pages.first() else { return 0 };
        self.pages.len() * allocated(first.capacity() * size_of::<T>())
            + allocated(self.pages.capacity() * size_of::<Vec<T>>())
    }

    pub fn push(&mut self, item: T) {
        let number = self.len as usize / PAGE;
        if number == self.pages.len() {
            if number == self.pages.capacity() {
                self.pages.reserve_exact(number / 4 + 1);
            }
            self.pages.push(Vec::with_capacity(if number == 0 { 1 } else { PAGE }));
        }
        let page = &mut self.pages[number];
        if page.len() == page.capacity() {
            page.reserve_exact(page.len());
        }
        page.push(item);
        self.len += 1;
    }

    pub fn pop(&mut self) -> Option<T> {
        let page = self.pages.last_mut()?;
        let item = page.pop();
        self.len -= 1;
        if page.is_empty() {
            self.pages.pop();
            if self.pages.len() <= self.pages.capacity() / 2 {
                self.pages.shrink_to_fit();
            }
        } else if (self.len as usize) < PAGE && self.len.is_power_of_two() {
            page.shrink_to_fit();
        }
        item
    }

    /// Drop an item and move the last one to its place. It does nothing to a column that is not in use, and so empty.
    pub fn swap_remove(&mut self, index: u32) {
        if let Some(last) = self.pop().filter(|_| index < self.len) {
            self[index] = last;
        }
    }

    /// The items at these indexes, or the last one for an index past the end. There must be one.
    #[inline(always)]
    pub fn gather<const N: usize>(&self, indexes: &[u32; N]) -> [&T; N] {
        std::array::from_fn(|n| &self[indexes[n].min(self.len - 1)])
    }

    /// As `gather`, also bringing into the cache what `read` reads of each. The loop is bare, to keep many in flight.
    #[inline(always)]
    pub fn fetch<const N: usize>(&self, indexes: &[u32; N], read: impl Fn(&T) -> u32) -> [&T; N] {
        let items = black_box(self.gather(indexes));
        black_box(items.iter().fold(0, |sum, item| sum ^ read(item)));
        items
    }

    #[inline(always)]
    pub fn get(&self, index: u32) -> Option<&T> {
        self.pages.get(index as usize / PAGE)?.get(index as usize % PAGE)
    }
}

impl<T> Index<u32> for Paged<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: u32) -> &T {
        &self.pages[index as usize / PAGE][index as usize % PAGE]
    }
}

impl<T> IndexMut<u32> for Paged<T> {
    #[inline(always)]
    fn index_mut(&mut self, index: u32) -> &mut T {
        &mut self.pages[index as usize / PAGE][index as usize % PAGE]
    }
}
