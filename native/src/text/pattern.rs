//! A user's regular expression, which is in RE2's syntax and must mean what it means there.
//!
//! It is rewritten for the regex crate with every literal written as a number, so that nothing that is plain text to
//! RE2 (`{`, `\<`, or `[` and `&&` in a class) is an operator. The bindings first let RE2 refuse what it would refuse.

use std::collections::BTreeSet;
use std::sync::OnceLock;

use regex_automata::meta::Regex;
use regex_automata::util::prefilter::Prefilter;
use regex_automata::util::syntax;
use regex_automata::{Anchored, Input, MatchKind};
use regex_syntax::hir::literal::{ExtractKind, Extractor};
use regex_syntax::hir::{Class, ClassBytes, ClassBytesRange, Hir, HirKind};

/// The limit on matches in one string. Each search takes linear time, so the total does too.
const MAX_MATCHES: usize = 256;
const KEYWORD_BYTES: usize = 3;

pub struct Pattern {
    regex: Regex,
    tree: Hir,
    size_bytes: usize,
    screen: OnceLock<Screen>,
}

/// Quick ways to tell that a pattern cannot be found in a record's values.
pub struct Screen {
    /// The pattern without `^`, `$` and `\b`, if it has literals that make it quick to search for.
    unanchored: Option<Regex>,
    pub may_match_numbers: bool,
}

impl Screen {
    /// If this is false, the pattern is not found in any slice of `bytes`.
    #[inline]
    pub fn may_be_within(&self, bytes: &[u8]) -> bool {
        self.unanchored.as_ref().is_none_or(|regex| regex.is_match(bytes))
    }
}

/// A part of a text that has been split at a pattern's matches.
pub enum Piece<'a> {
    Gap(&'a [u8]),
    Match(&'a [u8]),
    Unsearched(&'a [u8]),
}

impl Pattern {
    /// `size_bytes` is from `pattern_size`, in `sidecar/kernel/syntax.py`. It limits the automata and their caches.
    pub fn new(pattern: &str, size_bytes: usize) -> Result<Self, String> {
        let unsupported = || format!("the native kernel cannot run this pattern: {pattern}");
        let tree = parse(pattern).ok_or_else(unsupported)?;
        Ok(Self {
            regex: compile(&tree, size_bytes).ok_or_else(unsupported)?,
            tree,
            size_bytes,
            screen: OnceLock::new(),
        })
    }

    /// It is built on first use, because most patterns never need it.
    pub fn screen(&self) -> &Screen {
        self.screen.get_or_init(|| Screen {
            unanchored: compile(&without_assertions(&self.tree), self.size_bytes).filter(Regex::is_accelerated),
            may_match_numbers: may_match_only(&self.tree, b"0123456789.e+-"),
        })
    }

    pub fn found_in(&self, text: &[u8]) -> bool {
        self.regex.is_match(text)
    }

    /// Split `text` at the matches and pass on every piece, in order. Empty matches are ignored.
    pub fn cut<'a>(&self, text: &'a [u8], mut take: impl FnMut(Piece<'a>)) {
        let (mut done, mut at) = (0, 0);
        for _ in 0..MAX_MATCHES {
            let found = if at <= text.len() { self.regex.search(&Input::new(text).range(at..)) } else { None };
            let Some(found) = found else { return take(Piece::Gap(&text[done..])) };
            at = found.end() + usize::from(found.is_empty());
            if !found.is_empty() {
                take(Piece::Gap(&text[done..found.start()]));
                take(Piece::Match(&text[found.range()]));
                done = found.end();
            }
        }
        take(Piece::Unsearched(&text[done..]));
    }
}

/// Patterns that match at the start of a text. They are the program's own, so the default limits suit them.
pub struct Choice {
    near: Subset,
    /// Those that skip words to look for a keyword. They read far into any line, so they wait for one to be there.
    far: Option<(Prefilter, Subset)>,
}

/// Some patterns of a choice, and their indexes in it.
struct Subset(Regex, Vec<usize>);

impl Subset {
    fn new(trees: &[Hir], indexes: Vec<usize>) -> Option<Self> {
        let trees: Vec<_> = indexes.iter().map(|&index| &trees[index]).collect();
        let config = Regex::config().utf8_empty(false).auto_prefilter(false).onepass(false).dfa(false);
        Some(Self(Regex::builder().configure(config).build_many_from_hir(&trees).ok()?, indexes))
    }

    #[inline]
    fn first(&self, text: &[u8]) -> Option<(usize, usize)> {
        let found = self.0.search_half(&Input::new(text).anchored(Anchored::Yes))?;
        Some((self.1[found.pattern().as_usize()], found.offset()))
    }
}

/// If a pattern starts by skipping words, the keywords with one of which each of its matches ends.
fn keywords(tree: &Hir) -> Option<Vec<Vec<u8>>> {
    let HirKind::Concat(parts) = tree.kind() else { return None };
    let HirKind::Repetition(skipped) = parts[0].kind() else { return None };
    let skips_words = matches!(skipped.sub.kind(), HirKind::Concat(_)) && skipped.max.is_some_and(|most| most > 1);
    let mut ends = skips_words.then(|| Extractor::new().kind(ExtractKind::Suffix).extract(tree))?;
    ends.keep_last_bytes(KEYWORD_BYTES);
    let ends = ends.literals()?.iter().map(|end| end.as_bytes().to_vec());
    ends.map(|end| (end.len() == KEYWORD_BYTES).then_some(end)).collect()
}

impl Choice {
    pub fn new(patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Option<Self> {
        let trees: Vec<_> = patterns.into_iter().map(|pattern| parse(pattern.as_ref())).collect::<Option<_>>()?;
        let (far, near): (Vec<_>, _) = (0..trees.len()).partition(|&index| keywords(&trees[index]).is_some());
        let all_keywords = Vec::from_iter(trees.iter().filter_map(keywords).flatten().collect::<BTreeSet<_>>());
        Some(match Prefilter::new(MatchKind::LeftmostFirst, &all_keywords).filter(Prefilter::is_fast) {
            Some(filter) => Self { near: Subset::new(&trees, near)?, far: Some((filter, Subset::new(&trees, far)?)) },
            None => Self { near: Subset::new(&trees, (0..trees.len()).collect())?, far: None },
        })
    }

    /// The index of the first pattern that matches, and where its match ends.
    #[inline]
    pub fn first(&self, text: &[u8]) -> Option<(usize, usize)> {
        let far = self.far.as_ref().filter(|(filter, _)| filter.find(text, (0..text.len()).into()).is_some());
        self.near.first(text).into_iter().chain(far.and_then(|(_, far)| far.first(text))).min()
    }
}

fn parse(pattern: &str) -> Option<Hir> {
    let tree = syntax::parse_with(&Source(pattern).translate()?, &syntax::Config::new().utf8(false)).ok()?;
    Some(loosened(&tree))
}

fn compile(tree: &Hir, size_bytes: usize) -> Option<Regex> {
    let config = Regex::config()
        .utf8_empty(false)
        .nfa_size_limit(Some(size_bytes))
        .onepass_size_limit(Some(size_bytes / 4))
        .hybrid_cache_capacity(size_bytes / 2);
    Regex::builder().configure(config).build_from_hir(tree).ok()
}

fn without_assertions(tree: &Hir) -> Hir {
    match tree.kind() {
        HirKind::Look(_) => Hir::empty(),
        HirKind::Concat(parts) => Hir::concat(parts.iter().map(without_assertions).collect()),
        HirKind::Alternation(parts) => Hir::alternation(parts.iter().map(without_assertions).collect()),
        HirKind::Repetition(repeated) => Hir::repetition(repeated.with(without_assertions(&repeated.sub))),
        HirKind::Capture(group) => without_assertions(&group.sub),
        HirKind::Empty | HirKind::Literal(_) | HirKind::Class(_) => tree.clone(),
    }
}

/// Whether a match might consist only of these ASCII characters.
fn may_match_only(tree: &Hir, allowed: &[u8]) -> bool {
    let overlaps = |low: u32, high: u32| allowed.iter().any(|&byte| (low..=high).contains(&byte.into()));
    match tree.kind() {
        HirKind::Empty | HirKind::Look(_) => true,
        HirKind::Literal(text) => text.0.iter().all(|byte| allowed.contains(byte)),
        HirKind::Class(Class::Bytes(class)) => class.iter().any(|r| overlaps(r.start().into(), r.end().into())),
        HirKind::Class(Class::Unicode(class)) => class.iter().any(|r| overlaps(r.start().into(), r.end().into())),
        HirKind::Repetition(repeated) => repeated.min == 0 || may_match_only(&repeated.sub, allowed),
        HirKind::Capture(group) => may_match_only(&group.sub, allowed),
        HirKind::Concat(parts) => parts.iter().all(|part| may_match_only(part, allowed)),
        HirKind::Alternation(parts) => parts.iter().any(|part| may_match_only(part, allowed)),
    }
}

/// RE2 is lax about UTF-8. A class that spans the surrogates matches them, and one that has every character past ASCII,
/// as `.` does, also matches sequences that are too long or too high.
fn loosened(tree: &Hir) -> Hir {
    const TAIL: (u8, u8) = (0x80, 0xbf);
    let sequence = |bytes: &[(u8, u8)]| {
        let one = |&(low, high)| Hir::class(Class::Bytes(ClassBytes::new([ClassBytesRange::new(low, high)])));
        Hir::concat(bytes.iter().map(one).collect())
    };
    if let HirKind::Class(Class::Unicode(class)) = tree.kind() {
        let has = |low, high| class.iter().any(|range| range.start() <= low && high <= range.end());
        let mut choices = vec![tree.clone()];
        if has('\u{d7ff}', '\u{e000}') {
            choices.push(sequence(&[(0xed, 0xed), (0xa0, 0xbf), TAIL]));
        }
        if has('\u{80}', char::MAX) {
            choices.push(sequence(&[(0xe0, 0xe0), (0x80, 0x9f), TAIL]));
            choices.push(sequence(&[(0xf0, 0xf0), (0x80, 0x8f), TAIL, TAIL]));
            choices.push(sequence(&[(0xf4, 0xf4), (0x90, 0xbf), TAIL, TAIL]));
        }
        return Hir::alternation(choices);
    }
    match tree.kind() {
        HirKind::Concat(parts) => Hir::concat(parts.iter().map(loosened).collect()),
        HirKind::Alternation(parts) => Hir::alternation(parts.iter().map(loosened).collect()),
        HirKind::Repetition(repeated) => Hir::repetition(repeated.with(loosened(&repeated.sub))),
        _ => tree.clone(),
    }
}

fn literal(character: char) -> String {
    format!(r"\x{{{:x}}}", u32::from(character))
}

/// The part of a pattern not yet translated. A method returns None if it cannot translate its input.
struct Source<'a>(&'a str);

impl<'a> Source<'a> {
    fn eat(&mut self, prefix: &str) -> bool {
        self.0.strip_prefix(prefix).map(|rest| self.0 = rest).is_some()
    }

    fn take(&mut self, length: usize) -> Option<&'a str> {
        let (taken, rest) = self.0.split_at_checked(length)?;
        self.0 = rest;
        Some(taken)
    }

    fn until(&mut self, end: &str) -> Option<&'a str> {
        let (taken, rest) = self.0.split_once(end)?;
        self.0 = rest;
        Some(taken)
    }

    fn character(&mut self) -> Option<char> {
        let first = self.0.chars().next()?;
        self.take(first.len_utf8());
        Some(first)
    }

    fn translate(mut self) -> Option<String> {
        const SAME_MEANING: [(&str, &str); 5] =
            [(r"\b", r"(?-u:\b)"), (r"\B", r"(?-u:\B)"), (r"\A", r"\A"), (r"\z", r"\z"), (r"\C", "(?s-u:.)")];
        let mut out = String::new();
        while let Some(first) = self.0.chars().next() {
            if let Some((_, meaning)) = SAME_MEANING.iter().find(|(escape, _)| self.eat(escape)) {
                out += meaning;
            } else if self.eat(r"\Q") {
                let quoted = self.until(r"\E").or_else(|| self.take(self.0.len()))?;
                out.extend(quoted.chars().map(literal));
            } else if self.eat("(") {
                out += &self.group()?;
            } else if self.eat("[") {
                out += &self.class()?;
            } else if ")|*+?.^$".contains(first) {
                out += self.take(1)?;
            } else if let Some(counts) = self.repetition() {
                out += counts;
            } else {
                out += &self.named_class().or_else(|| self.single().map(literal))?;
            }
        }
        Some(out)
    }

    /// Translate what follows `(`. Groups never capture. If a flag repeats, the last one counts.
    fn group(&mut self) -> Option<String> {
        if self.eat("?P<") || self.eat("?<") {
            self.until(">")?;
        } else if self.eat("?") {
            let flags = self.take(self.0.find([':', ')'])?)?;
            let (on, off) = flags.split_once('-').unwrap_or((flags, ""));
            let on: String = "imsU".chars().filter(|&flag| on.contains(flag) && !off.contains(flag)).collect();
            let off: String = "imsUx".chars().filter(|&flag| off.contains(flag) || flag == 'x').collect();
            return Some(format!("(?{on}-{off}{}", self.character()?));
        }
        Some("(?:".into())
    }

    /// `{2}`, `{2,}` or `{2,3}`, if one is next. Any other brace is text.
    fn repetition(&mut self) -> Option<&'a str> {
        let is_count =
            |text: &str| text.parse::<u32>().is_ok_and(|count| count < 1_000_000_000 && count.to_string() == text);
        let (counts, _) = self.0.strip_prefix('{')?.split_once('}')?;
        let (least, most) = counts.split_once(',').unwrap_or((counts, ""));
        if is_count(least) && (most.is_empty() || is_count(most)) { self.take(counts.len() + 2) } else { None }
    }

    /// Translate the character class that follows `[`.
    fn class(&mut self) -> Option<String> {
        let mut out = String::from(if self.eat("^") { "[^" } else { "[" });
        loop {
            if self.0.starts_with("[:") && self.0[2..].contains(":]") {
                self.take(2);
                out += &format!("[:{}:]", self.until(":]")?);
            } else if let Some(class) = self.named_class() {
                out += &class;
            } else {
                out += &literal(self.single()?);
                if !self.0.starts_with("-]") && self.eat("-") {
                    out += &format!("-{}", literal(self.single()?));
                }
            }
            if self.eat("]") {
                return Some(out + "]");
            }
        }
    }

    /// `\d`, `\s` or `\w`, which are ASCII, or a Unicode class, if one is next.
    fn named_class(&mut self) -> Option<String> {
        let letter = self.0.strip_prefix('\\')?.chars().next().filter(|letter| "dDsSwWpP".contains(*letter))?;
        self.take(2);
        let mut negated = letter.is_ascii_uppercase();
        let members = match letter.to_ascii_lowercase() {
            'd' => "0-9".into(),
            's' => r"\t\n\f\r\x20".into(),
            'w' => "0-9A-Za-z_".into(),
            _ => {
                let braced = self.eat("{");
                negated ^= braced && self.eat("^");
                match if braced { self.until("}")? } else { self.take(1)? } {
                    "C" => r"\p{Cc}\p{Cf}\p{Co}".into(), // RE2 leaves out what is unassigned
                    name => format!(r"\p{{{name}}}"),
                }
            }
        };
        Some(format!("[{}{members}]", if negated { "^" } else { "" }))
    }

    /// One character, plain or escaped.
    fn single(&mut self) -> Option<char> {
        if !self.eat("\\") {
            return self.character();
        }
        let number = |digits, radix| char::from_u32(u32::from_str_radix(digits, radix).ok()?);
        let octal = self.0.bytes().take(3).take_while(|digit| matches!(digit, b'0'..=b'7')).count();
        if octal > 0 {
            return number(self.take(octal)?, 8);
        }
        match self.character()? {
            'x' if self.eat("{") => number(self.until("}")?, 16),
            'x' => number(self.take(2)?, 16),
            'a' => Some('\x07'),
            'f' => Some('\x0c'),
            'n' => Some('\n'),
            'r' => Some('\r'),
            't' => Some('\t'),
            'v' => Some('\x0b'),
            other => (!other.is_alphanumeric()).then_some(other),
        }
    }
}
