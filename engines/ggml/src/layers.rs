//! What is known of each layer in the process. Contexts share a model's layers, which last as long as its buffers.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex};

use crate::block::Block;
use crate::buffers::{is_expert_tensor, is_sealed};
use crate::card::Card;
use crate::ggml::{Buffer, Node};
use crate::instance::Instance;
use crate::layer::Layer;
use crate::moved::Moved;
use crate::repacked::{Repacked, may_suit};
use crate::{lock, report, rivals, vacancy};

/// What is known of a product's weights, or of another of the experts' tensors that has moved.
struct Entry {
    buffer: Buffer,
    layer: Option<Arc<Layer>>,
    /// With the layer's number in it.
    instance: Option<(Arc<Instance>, usize)>,
    /// For good: a graph with such a layer is slower in our hands than in ggml's.
    declined: bool,
    /// ggml's own layout of declined weights, once that has been tried.
    repacked: Option<Option<Arc<Repacked>>>,
    moved: Option<Moved>,
}

/// By the tensor's id. Loading holds the lock, so a second context waits for the first one's layers.
static ENTRIES: LazyLock<Mutex<HashMap<usize, Entry>>> = LazyLock::new(Mutex::default);

/// A block of a context's graphs.
pub struct Seen {
    /// The id of its down weights.
    pub weights: usize,
    pub card: Option<&'static Card>,
}

pub enum Standing {
    /// Not loaded yet, or loaded for cards.
    Open,
    /// If its products may have a better layout, they are to pass through our hands.
    Declined { may_be_repacked: bool },
    /// A GPU that has to be sent the weights is slower up to this batch.
    OnHost { faster_up_to_tokens: usize },
}

pub fn standing(weights: Node) -> Standing {
    match lock(&ENTRIES).get(&weights.id()) {
        Some(Entry { declined: true, repacked, .. }) => {
            Standing::Declined { may_be_repacked: !matches!(repacked, Some(None)) && may_suit(weights) }
        }
        Some(Entry { instance: Some((instance, _)), .. }) if instance.is_on_host() => {
            Standing::OnHost { faster_up_to_tokens: instance.faster_up_to_tokens() }
        }
        _ => Standing::Open,
    }
}

/// `None` in the dry runs of `--fit`, whose weights have no data, and whose buffers end without telling us.
fn entry(entries: &mut HashMap<usize, Entry>, weights: Node) -> Option<&mut Entry> {
    let buffer = weights.buffer().filter(|_| !weights.data.get().is_null())?;
    Some(entries.entry(weights.id()).or_insert(Entry {
        buffer,
        layer: None,
        instance: None,
        declined: false,
        repacked: None,
        moved: None,
    }))
}

/// Notes a block's layer. Returns false if it is not to be served.
pub fn learn(block: &Block) -> bool {
    let mut entries = lock(&ENTRIES);
    let Some(known) = entry(&mut entries, block.down()).filter(|known| !known.declined) else { return false };
    let layer = match &known.layer {
        Some(layer) if layer.is_computed_by(block) => return true,
        Some(_) => Err("two graphs compute the layer in different ways".to_owned()),
        None => Layer::new(block).map(Arc::new).map_err(|error| error.to_string()),
    };
    for (_, product) in &block.products {
        match &layer {
            Ok(layer) => {
                entry(&mut entries, product.weights).into_iter().for_each(|entry| entry.layer = Some(layer.clone()))
            }
            Err(reason) => decline_weights(&mut entries, product.weights, reason),
        }
    }
    layer.is_ok()
}

/// Leaves the layers that these nodes use to ggml, and makes their weights readable.
pub fn decline(nodes: &[Node], reason: &str) {
    let mut entries = lock(&ENTRIES);
    for weights in
        nodes.iter().filter_map(|node| node.operand("MUL_MAT_ID", 0)).filter(|weights| is_expert_tensor(weights))
    {
        decline_weights(&mut entries, weights, reason);
    }
    for tensor in nodes.iter().flat_map(|node| node.sources).flatten().map(|source| source.owner()) {
        if is_sealed(tensor)
            && is_expert_tensor(tensor)
            && let Some(entry) = entry(&mut entries, tensor)
            && (entry.declined || !tensor.name().ends_with(".weight"))
        {
            // SAFETY: a declined layer has been restored for good. Biases and scales are neither given up nor restored.
            entry.moved = unsafe { Moved::new(tensor) };
        }
    }
}

fn decline_weights(entries: &mut HashMap<usize, Entry>, weights: Node, reason: &str) {
    let Some(entry) = entry(entries, weights).filter(|entry| !entry.declined) else { return };
    entry.declined = true;
    match entry.layer.clone() {
        Some(layer) => decline_layer(entries, &layer, reason),
        None => report::decline(weights.name(), reason),
    }
    // ggml will send these weights to the card for a long batch.
    make_room(entries);
}

fn decline_layer(entries: &mut HashMap<usize, Entry>, layer: &Arc<Layer>, reason: &str) {
    // An instance holds its layers' records, and pins them. So it ends, and the next step makes one for the others.
    let place = entries_of(entries, layer).find_map(|entry| entry.instance.clone());
    if let Some((instance, _)) = place {
        for entry in entries.values_mut() {
            entry.instance.take_if(|(own, _)| Arc::ptr_eq(own, &instance));
        }
    }
    layer.leave_to_ggml();
    report::decline(&layer.name, reason);
    entries_of(entries, layer).for_each(|entry| entry.declined = true);
}

fn entries_of<'a>(entries: &'a mut HashMap<usize, Entry>, layer: &Arc<Layer>) -> impl Iterator<Item = &'a mut Entry> {
    entries.values_mut().filter(|entry| entry.layer.as_ref().is_some_and(|own| Arc::ptr_eq(own, layer)))
}

/// The instance that has a block's layer, and the layer's number in it. The first call loads all the layers that the
/// context has `seen`.
pub fn serving(block: &Block, seen: &[Seen], threads: usize) -> Option<(Arc<Instance>, usize)> {
    let (mut entries, id) = (lock(&ENTRIES), block.down().id());
    let waits = |entry: &&Entry| !entry.declined && entry.instance.is_none();
    if entries.get(&id).filter(waits).is_some() {
        let waiting = |seen: &Seen| Some((entries.get(&seen.weights).filter(waits)?.layer.clone()?, seen.card));
        let (layers, cards): (Vec<_>, Vec<_>) = seen.iter().filter_map(waiting).unzip();
        let cards: Vec<_> = cards.into_iter().flatten().collect();
        for (layer, outcome) in layers.iter().zip(Instance::load(&layers, &cards, threads)) {
            match outcome {
                Ok(place) => entries_of(&mut entries, layer).for_each(|entry| entry.instance = Some(place.clone())),
                Err(reason) => decline_layer(&mut entries, layer, &reason),
            }
        }
    }
    entries.get(&id).filter(|entry| !entry.declined)?.instance.clone()
}

/// The weights with which ggml should compute a node, if it is a product of a declined layer.
pub fn repacked(node: Node) -> Option<Arc<Repacked>> {
    let weights = node.operand("MUL_MAT_ID", 0).filter(|&weights| may_suit(weights))?;
    let mut entries = lock(&ENTRIES);
    let entry = entries.get_mut(&weights.id()).filter(|entry| entry.declined)?;
    entry.repacked.get_or_insert_with(|| Repacked::new(node, weights).map(Arc::new)).clone()
}

/// Makes weights readable for somebody who copies them.
pub fn restore(weights: Node) {
    if let Some(entry) = lock(&ENTRIES).get(&weights.id()) {
        entry.layer.iter().for_each(|layer| layer.restore());
        entry.repacked.iter().flatten().for_each(|repacked| repacked.restore(weights));
    }
}

/// A buffer is about to be freed. An instance ends with the last of its layers.
pub fn forget(buffer: Buffer) {
    let uses_it = |entry: &Entry| {
        entry.buffer == buffer || entry.layer.as_ref().is_some_and(|layer| layer.buffers.contains(&buffer))
    };
    let mut entries = lock(&ENTRIES);
    entries.retain(|_, entry| !uses_it(entry));
    if entries.is_empty() {
        rivals::forget();
        vacancy::forget();
    }
}

/// llama.cpp is about to place a model or a context, which may need the memory that the caches have taken.
pub fn make_room_on_cards() {
    make_room(&lock(&ENTRIES));
}

fn make_room(entries: &HashMap<usize, Entry>) {
    for (instance, _) in entries.values().filter_map(|entry| entry.instance.as_ref()) {
        instance.make_room();
    }
}
