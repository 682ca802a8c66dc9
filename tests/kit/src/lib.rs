//! What ftgen's tests share.

pub mod gpu;
pub mod layers;
