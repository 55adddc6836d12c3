//! Finds a shortest edit between two lists of lines, with Myers's algorithm in linear space.
//!
//! The libraries for this break ties in other ways than GNU's `diff`, even for two swapped lines, and cannot
//! be stopped.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::ops::Range;

use super::call::{Call, Result};

/// The lines of the old file that some lines of the new file replace.
pub(super) type Change = [Range<usize>; 2];

/// The changes, in order. A change may slide up to `margin` lines into the files' common start and end.
pub(super) fn changes<L: Eq + Hash>(call: &Call<'_>, files: &[Vec<L>; 2], margin: usize) -> Result<Vec<Change>> {
    let mut numbers = HashMap::new();
    let files = files.each_ref().map(|lines| {
        let number_of = |line| {
            let unused = numbers.len();
            *numbers.entry(line).or_insert(unused)
        };
        lines.iter().map(number_of).collect::<Vec<_>>()
    });
    let start = common_start(&files[0], &files[1]).saturating_sub(margin);
    let end = common_end(&files[0][start..], &files[1][start..]).saturating_sub(margin);
    let files = files.each_ref().map(|lines| &lines[start..lines.len() - end]);

    // A line that the other file lacks is changed for certain, so the search can do without it.
    let candidates = [0, 1].map(|side| {
        let others: HashSet<_> = files[1 - side].iter().collect();
        (0..files[side].len())
            .filter(|index| others.contains(&files[side][*index]))
            .collect::<Vec<_>>()
    });
    let [old, new] = [0, 1].map(|side| {
        candidates[side]
            .iter()
            .map(|index| files[side][*index])
            .collect::<Vec<_>>()
    });
    let mut is_changed = files.map(|lines| vec![true; lines.len()]);
    for pair in matching_pairs(call, &old, &new)? {
        for side in [0, 1] {
            is_changed[side][candidates[side][pair[side]]] = false;
        }
    }
    let [old_marks, new_marks] = &mut is_changed;
    slide(files[0], old_marks, new_marks);
    slide(files[1], new_marks, old_marks);

    let gaps = gaps(old_marks)
        .zip(gaps(new_marks))
        .filter(|(old, new)| !old.is_empty() || !new.is_empty());
    Ok(gaps
        .map(|(old, new)| [old, new].map(|range| start + range.start..start + range.end))
        .collect())
}

fn common_start(old: &[usize], new: &[usize]) -> usize {
    old.iter().zip(new).take_while(|(old, new)| old == new).count()
}

fn common_end(old: &[usize], new: &[usize]) -> usize {
    old.iter()
        .rev()
        .zip(new.iter().rev())
        .take_while(|(old, new)| old == new)
        .count()
}

/// The changed lines before each unchanged line, and after the last. Both files have as many such gaps.
fn gaps(is_changed: &[bool]) -> impl Iterator<Item = Range<usize>> {
    let mut next = 0;
    is_changed.split(|is_changed| !is_changed).map(move |gap| {
        next += gap.len() + 1;
        next - 1 - gap.len()..next - 1
    })
}

/// The places of the lines of a longest common subsequence, in no order.
fn matching_pairs(call: &Call<'_>, old: &[usize], new: &[usize]) -> Result<Vec<[usize; 2]>> {
    let mut pairs = Vec::new();
    let mut parts = vec![([0, 0], old, new)];
    while let Some(([x, y], old, new)) = parts.pop() {
        let start = common_start(old, new);
        let end = common_end(&old[start..], &new[start..]);
        pairs.extend((0..start).map(|index| [x + index, y + index]));
        pairs.extend((1..=end).map(|back| [x + old.len() - back, y + new.len() - back]));
        let [old, new] = [old, new].map(|lines| &lines[start..lines.len() - end]);
        if !old.is_empty() && !new.is_empty() {
            let [across, down] = middle(call, old, new)?;
            parts.push(([x + start, y + start], &old[..across], &new[..down]));
            parts.push(([x + start + across, y + start + down], &old[across..], &new[down..]));
        }
    }
    Ok(pairs)
}

/// A point halfway along a shortest edit, which searches from both ends meet at. The point `[x, y]` lies on the
/// diagonal `x + new.len() - y`.
fn middle(call: &Call<'_>, old: &[usize], new: &[usize]) -> Result<[usize; 2]> {
    let last_diagonal = old.len() + new.len();
    // The furthest `x` on each diagonal.
    let mut forward = vec![None; last_diagonal + 1];
    let mut backward = forward.clone();
    forward[new.len()] = Some(0);
    backward[old.len()] = Some(old.len());
    let reached = |origin: usize, steps: usize| {
        let diagonals = (origin.saturating_sub(steps)..=last_diagonal.min(origin + steps)).rev();
        diagonals.filter(move |diagonal| (diagonal + origin + steps).is_multiple_of(2))
    };
    let neighbours = |furthest: &[Option<usize>], diagonal: usize| {
        [diagonal.wrapping_sub(1), diagonal + 1].map(|other| furthest.get(other).copied().flatten())
    };
    let is_odd = last_diagonal % 2 == 1;
    let mut steps = 0;
    loop {
        call.require_room(0)?;
        steps += 1;
        for diagonal in reached(new.len(), steps) {
            let [below, above] = neighbours(&forward, diagonal);
            let Some(x) = below.map(|x| x + 1).max(above).map(|x| x.min(old.len()).min(diagonal)) else {
                continue;
            };
            let x = x + common_start(&old[x..], &new[x + new.len() - diagonal..]);
            forward[diagonal] = Some(x);
            if is_odd && backward[diagonal].is_some_and(|other| other <= x) {
                return Ok([x, x + new.len() - diagonal]);
            }
        }
        for diagonal in reached(old.len(), steps) {
            let [below, above] = neighbours(&backward, diagonal);
            let Some(x) = below.into_iter().chain(above.map(|x| x.saturating_sub(1))).min() else {
                continue;
            };
            let x = x.max(diagonal.saturating_sub(new.len()));
            let x = x - common_end(&old[..x], &new[..x + new.len() - diagonal]);
            backward[diagonal] = Some(x);
            if !is_odd && forward[diagonal].is_some_and(|other| other >= x) {
                return Ok([x, x + new.len() - diagonal]);
            }
        }
    }
}

/// Where equal lines let a run of changes move, joins it with its neighbours. It then goes as far down as it can, or
/// to the last place at which it faces a change in the other file.
fn slide(lines: &[usize], is_changed: &mut [bool], other: &[bool]) {
    let faces_change: Vec<_> = gaps(other).map(|gap| !gap.is_empty()).collect();
    let run_length = |marks: &[bool]| marks.iter().take_while(|is_changed| **is_changed).count();
    // `gap` is the number of unchanged lines before `start`.
    let mut gap = 0;
    let mut start = 0;
    while start < lines.len() {
        let mut end = start + run_length(&is_changed[start..]);
        let mut settled_length = 0;
        let mut facing_end = None;
        while settled_length != end - start {
            settled_length = end - start;
            while start > 0 && lines[start - 1] == lines[end - 1] {
                is_changed.swap(start - 1, end - 1);
                end -= 1;
                gap -= 1;
                start -= is_changed[..start]
                    .iter()
                    .rev()
                    .take_while(|is_changed| **is_changed)
                    .count();
            }
            facing_end = faces_change[gap].then_some(end);
            while end < lines.len() && lines[start] == lines[end] {
                is_changed.swap(start, end);
                start += 1;
                gap += 1;
                end += run_length(&is_changed[end..]);
                facing_end = faces_change[gap].then_some(end).or(facing_end);
            }
        }
        while facing_end.is_some_and(|facing_end| facing_end < end) {
            is_changed.swap(start - 1, end - 1);
            start -= 1;
            end -= 1;
            gap -= 1;
        }
        start = end + 1;
        gap += 1;
    }
}
