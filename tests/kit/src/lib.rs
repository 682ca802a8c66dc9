//! What ftgen's tests share.

pub mod layers;
