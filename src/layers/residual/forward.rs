//! A residual block's forward, a few images at a time.

use super::Units;
use super::backward::Saved;
use super::network::{Convolution, Network, Normalised, through};
use crate::{Context, Result, Value};

pub(super) fn in_tiles(cx: &mut Context, units: &Units, x: Value) -> Result<Value> {
    let session = cx.session;
    let step = units.step;
    let slot = x.slot;
    let x = { x }.array;

    // The statistics are taken in the order of the layer-by-layer form, which another process may be running.
    let mut inner: Vec<Normalised> = Vec::new();
    let mut whole = None;
    let mut is_tracked = slot.is_some();
    for &unit in &units.inner {
        let convolution = Convolution::new(cx, unit, "batch norm + relu", is_tracked);
        let normalised;
        (normalised, whole) =
            convolution.measure(cx, step, |range| through(session, &inner, &x, whole.as_ref(), range))?;
        is_tracked = normalised.is_tracked(cx);
        inner.push(normalised);
    }
    let last = Convolution::new(cx, units.last, "batch norm + add + relu", is_tracked);
    let shortcut = units.shortcut.map(|unit| {
        Convolution::new(cx, unit, "batch norm", slot.is_some()).measure(cx, step, |range| x.narrow(range))
    });
    let (shortcut, whole_shortcut) = shortcut.transpose()?.unzip();
    let (last, whole_last) =
        last.measure(cx, step, |range| through(session, &inner, &x, whole.as_ref(), range))?;
    drop(whole);

    let shortcut_is_tracked = shortcut.as_ref().map_or(slot.is_some(), |shortcut| shortcut.is_tracked(cx));
    let is_tracked = last.is_tracked(cx) || shortcut_is_tracked;
    let network = Network { inner, last, shortcut, step };
    let is_kept = cx.records(is_tracked);
    let out = if cx.outputs_are_unread {
        cx.backend.sizer().empty(&units.last.output, x.dtype())?
    } else {
        network.output(session, &x, !is_kept, [whole_last, whole_shortcut.flatten()])?
    };
    let saved = Saved { network, x, slot, shortcut_is_tracked };
    Ok(cx.result(out, is_tracked, move |b, dy| saved.backward(b, dy)))
}
