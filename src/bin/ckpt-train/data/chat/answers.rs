//! Where the assistant's turns lie in a rendered conversation.

use std::ops::Range;

use super::conversation::Conversation;
use super::style::{Style, shared};
use super::tags::{Part, Tag, split_markup};

/// What the model writes in one go, in bytes of the rendered text.
pub(super) struct Turn {
    pub message: usize,
    pub text: Range<usize>,
    /// If no known marker ends `text`: how far a marker after it may lie.
    pub unmarked_until: Option<usize>,
}

/// The tags of one message that follow one another, or the place of a message that has none.
struct Stretch<'a> {
    message: usize,
    tags: &'a [(usize, &'a Tag)],
}

/// The assistant's turns in `text`, in which `tags` have their places.
pub(super) fn find(conversation: &Conversation, tags: &[Tag], text: &str, style: &Style) -> Vec<Turn> {
    let mut placed: Vec<(usize, &Tag)> = tags.iter().filter_map(|tag| Some((tag.place?, tag))).collect();
    placed.sort_by_key(|(place, _)| *place);
    let mut is_placed = vec![false; conversation.messages.len()];
    placed.iter().for_each(|(_, tag)| is_placed[tag.message] = true);
    // A call may be printed with none of its texts. It then lies between its neighbours.
    let mut unplaced = (conversation.messages.iter().enumerate())
        .filter(|&(index, message)| !is_placed[index] && message.has_calls())
        .map(|(message, _)| Stretch { message, tags: &[] })
        .peekable();
    let mut stretches = Vec::new();
    for tags in placed.chunk_by(|a, b| a.1.message == b.1.message) {
        let message = tags[0].1.message;
        stretches.extend(std::iter::from_fn(|| unplaced.next_if(|earlier| earlier.message < message)));
        stretches.push(Stretch { message, tags });
    }
    stretches.extend(unplaced);

    let mut turns = Vec::new();
    let (mut cursor, mut passed) = (0, 0);
    for Stretch { message, tags } in stretches {
        passed += tags.len();
        let next = placed.get(passed).map_or(text.len(), |(place, _)| *place);
        let given = &conversation.messages[message];
        if given.role() == "assistant"
            && let Some(inner) = inner(tags, given.content(), text, cursor..next, style)
        {
            let after = &text[inner.end..next];
            let markers = style.ends.iter().filter_map(|end| Some(after.find(end)? + end.len()));
            let marker = markers.min();
            cursor = inner.end + marker.unwrap_or(0);
            turns.push(Turn {
                message,
                text: inner.start..cursor,
                unmarked_until: marker.is_none().then_some(next),
            });
        }
        cursor = tags.last().map_or(cursor, |(place, _)| cursor.max(*place));
    }
    turns
}

/// From the end of a turn's header to the end of its last text, within the `room` between its neighbours.
fn inner(
    tags: &[(usize, &Tag)],
    content: &str,
    text: &str,
    room: Range<usize>,
    style: &Style,
) -> Option<Range<usize>> {
    let (Some(&(first, first_tag)), Some(&(last, last_tag))) = (tags.first(), tags.last()) else {
        let found = style
            .openings
            .iter()
            .filter_map(|opening| Some(text[room.clone()].find(opening)? + opening.len()));
        return found.min().map(|header| room.start + header..room.start + header);
    };
    let [head, _, tail] = split_markup(content);
    let before = &text[room.start..first];
    let header =
        style.openings.iter().filter_map(|opening| Some(before.rfind(opening)? + opening.len())).max();
    let own = [head, head.trim_start()].into_iter().find_map(|head| before.strip_suffix(head));
    let start = header.or(own.filter(|_| first_tag.part == Part::ContentStart).map(str::len));
    let tail =
        if last_tag.part == Part::ContentEnd { shared(tail.trim_end(), &text[last..room.end]) } else { "" };
    Some(start.map_or(first, |start| room.start + start)..last + tail.len())
}
