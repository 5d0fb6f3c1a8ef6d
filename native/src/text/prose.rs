//! The masks that read a string as words: case, listed words, punctuation and white space.

use std::sync::LazyLock;

use caseless::Caseless;
use foldhash::HashSet;
use unicode_general_category::get_general_category;

use crate::types::MaskSpec;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Word,
    Space,
    Punctuation,
    Other,
}

fn class_of(character: char) -> Class {
    match (character, get_general_category(character).abbreviation().as_bytes()[0]) {
        ('_', _) | (_, b'L' | b'M' | b'N') => Class::Word,
        ('\t'..='\r' | '\u{85}', _) | (_, b'Z') => Class::Space,
        (_, b'P') => Class::Punctuation,
        _ => Class::Other,
    }
}

/// Each run of characters of one class. A mark or a stray byte is part of a word.
fn runs(mut text: &[u8]) -> impl Iterator<Item = (Class, &[u8])> {
    static ASCII: LazyLock<[Class; 128]> =
        LazyLock::new(|| std::array::from_fn(|code| class_of(char::from(code as u8))));
    let ascii = &*ASCII;
    let first_of = |text: &[u8]| {
        if let Some(&class) = ascii.get(usize::from(*text.first()?)) {
            return Some((class, 1));
        }
        let character = text[..text.len().min(4)].utf8_chunks().next()?.valid().chars().next();
        Some(character.map_or((Class::Word, 1), |character| (class_of(character), character.len_utf8())))
    };
    std::iter::from_fn(move || {
        let (class, mut length) = first_of(text)?;
        while let Some((_, width)) = first_of(&text[length..]).filter(|(next, _)| *next == class) {
            length += width;
        }
        Some((class, text.split_off(..length)?))
    })
}

fn fold<'a>(text: &[u8], out: &'a mut Vec<u8>) -> &'a [u8] {
    out.clear();
    if text.is_ascii() {
        out.extend(text.iter().map(u8::to_ascii_lowercase));
        return out;
    }
    for chunk in text.utf8_chunks() {
        for character in chunk.valid().chars().default_case_fold() {
            out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
        }
        out.extend_from_slice(chunk.invalid());
    }
    out
}

pub struct Prose {
    case: bool,
    words: HashSet<Vec<u8>>,
    punctuation: bool,
    whitespace: bool,
}

impl Prose {
    /// None if the spec asks for none of these masks.
    pub fn new(spec: &MaskSpec) -> Option<Self> {
        let &MaskSpec { case, punctuation, whitespace, .. } = spec;
        let words: HashSet<_> = spec.words.iter().map(|word| word.clone().into_bytes()).collect();
        (case || punctuation || whitespace || !words.is_empty()).then_some(Self {
            case,
            words,
            punctuation,
            whitespace,
        })
    }

    pub fn rewrite(&self, text: &[u8], folded: &mut Vec<u8>, out: &mut Vec<u8>) {
        if self.case {
            self.rewrite_runs(fold(text, folded), |word| self.words.contains(word), out);
        } else {
            self.rewrite_runs(text, |word| self.words.contains(fold(word, folded)), out);
        }
    }

    /// Remove listed words and the space after them. Remove punctuation, leaving a space between two words.
    fn rewrite_runs(&self, text: &[u8], mut is_listed: impl FnMut(&[u8]) -> bool, out: &mut Vec<u8>) {
        let start = out.len();
        let (mut last, mut parted, mut dropped_word) = (Class::Other, false, false);
        for (class, run) in runs(text) {
            let listed = class == Class::Word && !self.words.is_empty() && is_listed(run);
            let after_dropped_word = std::mem::replace(&mut dropped_word, listed);
            match class {
                Class::Word if listed => {}
                Class::Space if after_dropped_word => {}
                Class::Punctuation if self.punctuation => parted |= last == Class::Word,
                Class::Space if self.whitespace => (last, parted) = (Class::Space, true),
                _ => {
                    if out.len() > start && parted && (last == Class::Space || class == Class::Word) {
                        out.push(b' ');
                    }
                    out.extend_from_slice(run);
                    (last, parted) = (class, false);
                }
            }
        }
    }
}
