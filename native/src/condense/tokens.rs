//! Splits the parts of a record into tokens.

use super::judge::{Place, judge_last};
use super::line::{DependsOn, Span, Token, Tokens};
use super::outline::{Outline, Part};
use super::scan::{self, PADDING};
use super::words::*;

const MAX_TOKENS: usize = 8192;

/// Returns None if a text is binary, or if there are too many tokens.
pub fn split(line: &mut Tokens, vocabulary: &mut Vocabulary, outline: &Outline) -> Option<()> {
    let texts = &outline.texts[..];
    line.clear();
    line.is_trouble = outline.is_trouble;
    // For each part, its first token and any name that it has.
    let mut starts = Vec::with_capacity(outline.parts.len());
    let mut trace_ids_before_field = usize::MAX;
    for (index, &part) in outline.parts.iter().enumerate() {
        starts.push((line.tokens.len(), Span::EMPTY));
        match part {
            Part::Key { name, flags, is_message } => {
                let mut piece = *vocabulary.classify(&texts[name.start as usize..], name.len());
                if piece.is_respelled || piece.class >= Class::Number {
                    piece.spelling = hash(name.of(texts));
                }
                (piece.class, piece.flags, starts[index].1) = (Class::Literal, flags, name);
                let text = if is_message { Span::EMPTY } else { name };
                line.tokens.push(Token { piece, text, before: b'{', is_key: true, ..Token::default() });
            }
            Part::Field { name } => {
                let piece = Piece { spelling: hash(b""), ..Piece::default() };
                line.tokens.push(Token { piece, before: b'{', ..Token::default() });
                starts[index].1 = name;
            }
            Part::Text { text, key, has_key, is_in_data } => {
                let (padded, (_, name)) = (&texts[..text.end as usize + PADDING], starts[key as usize]);
                line.is_in_data = is_in_data;
                split_text(line, vocabulary, padded, text.start as usize, name, has_key)?;
            }
            Part::Hide { since } => {
                line.tokens[starts[since as usize].0..].iter_mut().for_each(|token| token.is_hidden = true)
            }
            Part::Tail { since, head_words } => line.mark_tail(starts[since as usize].0, head_words.into()),
            Part::TraceId => trace_ids_before_field = line.trace_ids.len(),
        }
        if line.tokens.len() > MAX_TOKENS {
            return None;
        }
    }
    line.trace_ids.truncate(trace_ids_before_field);
    line.read_as_http(texts);
    line.number_places();
    line.hash_literally(texts);
    Some(())
}

/// The text is from `base` on, and is followed by the padding.
fn split_text(
    line: &mut Tokens,
    vocabulary: &mut Vocabulary,
    texts: &[u8],
    base: usize,
    name: Span,
    has_key: bool,
) -> Option<()> {
    let (text, first) = (&texts[base..], line.tokens.len());
    let mut at = 0;
    let (mut before, mut is_linked) = (if has_key { b'"' } else { 0 }, has_key);
    // While in a stack frame: the first byte of the line end that began it.
    let mut frame = if scan::is_frame(text) { b'\n' } else { 0 };
    // Where the tokens of this line begin, unless it is the text's first.
    let mut later_line = MAX_TOKENS;
    while at < text.len() - PADDING {
        let (end, counts) = scan::piece_end(text, at);
        if end > at {
            let count = line.tokens.len();
            if count > MAX_TOKENS {
                return None;
            }
            // It is filled in its place, because copying a token that was just changed stalls the processor.
            line.tokens.push(Token { text: Span::new(base + at, base + end), before, ..Token::default() });
            let (token, ahead) = (&mut line.tokens[count], &text[at..]);
            let (piece, rest) = ahead.split_at(end - at);
            at = end;
            if frame != 0 && token.keep_as_frame(piece) {
                line.has_frames = true;
            } else {
                match vocabulary.number_class(ahead, piece.len(), counts) {
                    Some(class) => token.piece.class = class,
                    None => token.piece = *vocabulary.classify(ahead, piece.len()),
                }
                if before == b'"' && token.piece.flags == 0 && scan::is_user_agent(piece) {
                    (token.piece.class, token.is_id, token.depends_on) = (Class::Number, true, DependsOn::Quote);
                    at = scan::user_agent_end(text, end);
                } else {
                    token.label = name;
                    judge_last(vocabulary, line, &Place { texts, piece, rest, is_linked, index: count - first });
                }
            }
            (before, is_linked) = (b' ', true);
            at += usize::from(text[at] == b' ');
            continue;
        }
        let (byte, is_escape) = (text[at], text[at] == b'\\');
        let delimiter = if is_escape { text[at + 1] } else { byte };
        if byte == 0 {
            return None;
        }
        at = scan::delimiter_end(text, at);
        if delimiter == if is_escape { b'n' } else { b'\n' } {
            (frame, is_linked) = (if scan::is_frame(&text[at..]) { byte } else { 0 }, false);
            if frame != 0 {
                // Go names a function above its frame.
                let tokens = line.tokens.iter_mut().skip(later_line);
                for token in tokens.filter(|token| matches!(token.piece.class, Class::Word | Class::Name)) {
                    token.piece.class = Class::Literal;
                }
            }
            later_line = line.tokens.len();
        } else if delimiter > b' ' && (!is_escape || delimiter == b'"') {
            (before, is_linked) = (delimiter, is_linked && matches!(delimiter, b'=' | b':' | b'"' | b'\'' | b'('));
            frame = if byte == b'"' && frame == b'\\' { 0 } else { frame };
        }
        at += usize::from(text[at] == b' ');
    }
    Some(())
}
